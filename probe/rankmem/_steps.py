"""Counts training steps. Calls of Optimizer.step are not steps: a step may make several.

A step begins when an optimizer comes round again, or when a new one follows a forward pass.
"""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

_FRAMES_BETWEEN_NESTED_STEPS = 8


class StepCounter:
    def __init__(self, torch: Any) -> None:
        self.count = 0
        # Rises with each node that autograd records, so it tells whether a forward pass came between two calls.
        self._autograd_position = getattr(getattr(torch._C, "_autograd", None), "_get_sequence_nr", lambda: 0)
        self._position = -1
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped: dict[int, set[int]] = {}  # in this step: optimizers, and the parts that each has updated
        self._alone = 0  # the id of the optimizer whose one call was all of this step
        self._nests = False  # a step has been seen inside another

    def has_graph(self) -> bool:
        """Whether autograd has recorded anything since the last call of a step."""
        return bool(self._autograd_position() > max(self._position, 0))

    def note_call(self, optimizer: Any, wrapper_depth: int) -> None:
        """torch's wrapper round Optimizer.step is `wrapper_depth` frames above the caller."""
        position = self._autograd_position()
        # A step leaves the processor's caches cold, so the usual loop is told with as few objects touched as can be.
        if id(optimizer) == self._alone and position != self._position:
            self._position = position
            self.count += 1
        elif _inside_another_step(sys._getframe(wrapper_depth + 1)):
            self._alone, self._nests = 0, True
        else:
            self._note_outermost(optimizer, position)

    def _note_outermost(self, optimizer: Any, position: int) -> None:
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


def _inside_another_step(wrapper: FrameType) -> bool:
    code, frame = wrapper.f_code, wrapper.f_back
    for _ in range(_FRAMES_BETWEEN_NESTED_STEPS):
        if frame is None:
            return False
        if frame.f_code is code:
            return True
        frame = frame.f_back
    return False
