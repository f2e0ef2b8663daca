"""Counts training steps. Calls of Optimizer.step are not steps: a step may make several."""

from __future__ import annotations

from types import FrameType
from typing import Any

from rankmem import _topology

_FRAMES_BETWEEN_NESTED_STEPS = 6


class StepCounter:
    def __init__(self, torch: Any) -> None:
        self.count = 0
        # Rises with each node that autograd records, so it tells whether a forward pass came between two calls.
        self._autograd_position = getattr(getattr(torch._C, "_autograd", None), "_get_sequence_nr", lambda: 0)
        self._position = -1
        self._stepped: set[int] = set()

    def note_call(self, optimizer: Any, caller: FrameType) -> None:
        """`caller` is the frame of torch's wrapper round Optimizer.step."""
        if _inside_another_step(caller):
            return
        position = self._autograd_position()
        # With no forward pass in sight (CUDA graphs), a step begins when an optimizer comes round again.
        if position != self._position or (id(optimizer) in self._stepped and not _topology.steps_in_parts()):
            self.count += 1
            self._position = position
            self._stepped = set()
        self._stepped.add(id(optimizer))


def _inside_another_step(wrapper: FrameType) -> bool:
    frame = wrapper.f_back
    for _ in range(_FRAMES_BETWEEN_NESTED_STEPS):
        if frame is None:
            return False
        if frame.f_code is wrapper.f_code:
            return True
        frame = frame.f_back
    return False
