"""Counts training steps. Calls of Optimizer.step are not steps: a step may make several.

A step begins when an optimizer is called a second time, or when a new optimizer follows a forward pass.
"""

from __future__ import annotations

import sys
import weakref
from types import CodeType, FrameType
from typing import Any, Callable

from rankmem._patching import as_hook

HOOK = "steps"
_FRAMES_BETWEEN_NESTED_STEPS = 8


class StepCounter:
    """Calls `notify` for each call of Optimizer.step, except for a usual step while `only_counts` is set.

    The usual step is a forward pass and one call of one optimizer. It leaves the processor's caches cold, so its cost
    is in how many objects the hook touches. Hence the slots, and one flat method that reads no clock.
    """

    __slots__ = (
        *("count", "only_counts", "_notify", "_is_compiling", "_is_traced", "_autograd_position"),
        *("_position", "_known", "_stepped", "_alone", "_nests", "_note_safely", "_wrappers"),
    )

    def __init__(self, torch: Any, notify: Callable[[Any], None]) -> None:
        """`notify` is given the optimizer, and must not raise."""
        self._notify = notify
        self._note_safely = as_hook(HOOK, self._note_unusual_call)
        self._wrappers: set[CodeType] = set()
        compiler = getattr(torch, "compiler", None)
        in_older_torch = getattr(getattr(torch, "_utils", None), "is_compiling", lambda: False)
        self._is_compiling = getattr(compiler, "is_compiling", in_older_torch)
        self._is_traced = getattr(compiler, "is_dynamo_compiling", self._is_compiling)  # cheaper, but misses export
        # Rises with each node that autograd records, so it tells whether a forward pass came between two calls.
        self._autograd_position = getattr(getattr(torch._C, "_autograd", None), "_get_sequence_nr", lambda: 0)
        self.restart()

    def restart(self) -> None:
        self.count = 0
        self.only_counts = False  # any thread may set it
        self._position = -1
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped: dict[int, set[int]] = {}  # in this step: optimizers, and the parts that each has updated
        self._alone = 0  # the id of the optimizer whose one call was all of this step
        self._nests = False  # a step has been seen inside another

    def has_graph(self) -> bool:
        """Whether autograd has recorded anything since the last call of a step."""
        return bool(self._autograd_position() > max(self._position, 0))

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """torch's global post-step hook."""
        is_traced = self._is_traced  # faster than a method call, which searches the class first
        if is_traced():  # a constant to the compiler, which then traces nothing more
            return
        autograd_position = self._autograd_position
        position = autograd_position()
        if id(optimizer) == self._alone and position != self._position:
            self._position = position
            self.count += 1
            if not self.only_counts:
                self._notify(optimizer)
        elif not self._is_compiling():
            self._note_safely(optimizer, position, sys._getframe(1))
            self._notify(optimizer)

    def _note_unusual_call(self, optimizer: Any, position: int, wrapper: FrameType) -> None:
        """`wrapper` is the frame of the wrapper round Optimizer.step."""
        self._wrappers.add(wrapper.f_code)
        if _inside_another_step(wrapper, self._wrappers):
            self._alone, self._nests = 0, True
            return
        after_forward, self._position = position != self._position, position
        key, part = id(optimizer), _first_parameter(optimizer)
        parts = self._stepped.get(key)
        if parts is not None:
            # ZeRO calls one optimizer once for each part of the model. CUDA graphs show no forward pass.
            begins = after_forward or part in parts
        elif key in self._known:
            begins = False
        else:
            self._known[key] = optimizer
            begins = after_forward
        self._alone = key if begins and not self._nests else 0
        if begins:
            self.count += 1
            self._stepped = {key: {part}}
        else:
            self._stepped.setdefault(key, set()).add(part)


def _first_parameter(optimizer: Any) -> int:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            return id(parameter)
    return 0


def _inside_another_step(wrapper: FrameType, wrappers: set[CodeType]) -> bool:
    frame = wrapper.f_back
    for _ in range(_FRAMES_BETWEEN_NESTED_STEPS):
        if frame is None:
            return False
        if frame.f_code in wrappers:
            return True
        frame = frame.f_back
    return False
