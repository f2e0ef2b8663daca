"""Measures how much of what is allocated is the model, so that weights and gradients are not taken for a leak.

A measurement takes milliseconds, so one is made only when the allocator shows that the model may have changed.
"""

from __future__ import annotations

import time
import weakref
from typing import Any, Mapping

from rankmem import _breakdown, _faults
from rankmem._breakdown import Breakdown
from rankmem._models import HOOK, Models

BREAKDOWN_AFTER_STEPS = 2  # by then every optimizer has its state, also one that steps in parts
MOVE_BYTES = 32 << 20
CHANGE_SHARE = 0.02
PAUSE_PER_SECOND_SPENT = 200

Sizes = Mapping[int, int]  # bytes on each GPU


class _RateLimited:
    def __init__(self) -> None:
        self.sizes: Sizes = {}
        self._floors: Sizes = {}
        self._allowed_at = 0.0

    def has_moved(self, floors: Sizes) -> bool:
        """Whether the memory kept between steps has risen since the last measurement, or fallen below the model."""
        for device, floor_bytes in floors.items():
            before_bytes = self._floors.get(device, 0)
            least_bytes = min(before_bytes, self.sizes.get(device, 0))
            if not least_bytes - MOVE_BYTES <= floor_bytes <= before_bytes + MOVE_BYTES:
                return True
        return False

    def is_allowed(self) -> bool:
        return time.monotonic() >= self._allowed_at

    def measured(self, floors: Sizes, began: float) -> None:
        self._floors = floors
        self._allowed_at = time.monotonic() + PAUSE_PER_SECOND_SPENT * (time.thread_time() - began)


class LoadedWeights(_RateLimited):
    """The weights of all modules, for while no step ends. On the probe's thread."""

    def __init__(self, torch: Any, models: Models) -> None:
        super().__init__()
        self._torch, self._models, self._made = torch, models, 0

    def update(self, floors: Sizes) -> Sizes:
        if (self._made != self._models.made or self.has_moved(floors)) and self.is_allowed():
            began, self._made = time.thread_time(), self._models.made
            self.sizes = self._models.weights_bytes(self._torch)
            self.measured(floors, began)
        return self.sizes


class TrainedModel(_RateLimited):
    """The model in training, with its gradients and state, at the ends of steps. On the job's thread.

    A model that an earlier trial left behind is not counted, and neither are weights that keep being added to this one.
    """

    def __init__(self, torch: Any, models: Models) -> None:
        super().__init__()
        self.breakdown: Breakdown | None = None
        self._torch, self._models = torch, models
        self._has_stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepping: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # since the last new one
        self._made = 0, 0  # Models.made at the last two new optimizers; older modules are an earlier trial's
        self._weights_bytes: int | None = None  # None: the optimizers have changed since they were measured
        self._breakdown_step: int | None = BREAKDOWN_AFTER_STEPS
        self._has_tried_breakdown = False
        self._outline: Breakdown | None = None

    def note(self, optimizer: Any) -> None:
        key = id(optimizer)
        if key not in self._stepping:
            if key not in self._has_stepped:
                self._stepping.clear()
                self._made = self._made[1], self._models.made
            self._has_stepped[key] = self._stepping[key] = optimizer
            self._weights_bytes = None

    def wants_first_breakdown(self, steps: int) -> bool:
        return not self._has_tried_breakdown and steps >= BREAKDOWN_AFTER_STEPS

    def update(self, steps: int, floors: Sizes) -> None:
        """Does one piece of work at most, to keep the pause short. Only the first breakdown cannot wait."""
        has_new_optimizer = self._has_tried_breakdown and self._weights_bytes is None
        is_stale = has_new_optimizer or self.has_moved(floors)
        if self._has_tried_breakdown and not ((is_stale or self._breakdown_step) and self.is_allowed()):
            return
        began, measured_floors = time.thread_time(), self._floors
        try:
            if self.wants_first_breakdown(steps) or (self._outline and steps >= (self._breakdown_step or 0)):
                self._take_breakdown(steps, floors)
            elif self._breakdown_step and not self._outline and not has_new_optimizer:
                self._outline = _breakdown.outline(self._torch, self._models.everything())
            elif self._has_tried_breakdown and is_stale:
                measured_floors = floors
                self._measure(steps)
        finally:
            self.measured(measured_floors, began)

    def _take_breakdown(self, steps: int, floors: Sizes) -> None:
        outline, self._outline, self._breakdown_step, self._has_tried_breakdown = self._outline, None, None, True
        found = self._models.everything()
        if self._models.was_built_before_attach(found):
            _faults.missing(HOOK, "the model was built before attach()")
        else:
            outline = outline or _breakdown.outline(self._torch, found)
            self.breakdown = _breakdown.at_step_end(self._torch, found, outline, steps, floors)

    def _measure(self, steps: int) -> None:
        found = self._models.trained_by(list(self._stepping.values()), made_since=self._made[0])
        weights_bytes, sizes = _breakdown.model_bytes(self._torch, found)
        before_bytes = sum((self.sizes or sizes).values())
        if self._weights_bytes is None or weights_bytes <= (1 + CHANGE_SHARE) * self._weights_bytes:
            self._weights_bytes, self.sizes = weights_bytes, sizes
        if self._breakdown_step is None and abs(sum(self.sizes.values()) - before_bytes) > CHANGE_SHARE * before_bytes:
            self._breakdown_step = steps + 1
