"""Measures how much of what is allocated is the model, so that weights, gradients or a new model pass for no leak.

A measurement takes milliseconds, so there is one only when the allocator shows that the model may have changed.
"""

from __future__ import annotations

import time
import weakref
from typing import Any, Mapping

from rankmem import _census, _faults
from rankmem._census import Census
from rankmem._models import HOOK, Models

CENSUS_AFTER_STEPS = 2  # by then every optimizer has its state, also one that steps in parts
MOVE_BYTES = 32 << 20
CHANGE_SHARE = 0.02
REST_PER_SECOND_SPENT = 200

Sizes = Mapping[int, int]  # bytes on each card


class _Pacing:
    def __init__(self) -> None:
        self.sizes: Sizes = {}
        self._floors: Sizes = {}
        self._rested_at = 0.0

    def has_moved(self, floors: Sizes) -> bool:
        """To a new high, which a floor that only wobbles seldom sets; or to less than the model."""
        for device, floor_bytes in floors.items():
            before_bytes = self._floors.get(device, 0)
            least_bytes = min(before_bytes, self.sizes.get(device, 0))
            if not least_bytes - MOVE_BYTES <= floor_bytes <= before_bytes + MOVE_BYTES:
                return True
        return False

    def is_rested(self) -> bool:
        return time.monotonic() >= self._rested_at

    def measured(self, floors: Sizes, began: float) -> None:
        self._floors = floors
        self._rested_at = time.monotonic() + REST_PER_SECOND_SPENT * (time.thread_time() - began)


class LoadedWeights(_Pacing):
    """The weights of all modules, for while no step ends. On the probe's thread."""

    def __init__(self, torch: Any, models: Models) -> None:
        super().__init__()
        self._torch, self._models, self._made = torch, models, 0

    def update(self, floors: Sizes) -> Sizes:
        if (self._made != self._models.made or self.has_moved(floors)) and self.is_rested():
            began, self._made = time.thread_time(), self._models.made
            self.sizes = self._models.weights_bytes(self._torch)
            self.measured(floors, began)
        return self.sizes


class TrainedModel(_Pacing):
    """The model in training, with its gradients and state, at the ends of steps. On the job's thread.

    A model that an earlier trial left behind is not counted, and neither are weights that keep being added to this one.
    """

    def __init__(self, torch: Any, models: Models) -> None:
        super().__init__()
        self.census: Census | None = None
        self._torch, self._models = torch, models
        self._has_stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepping: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # since the newest began
        self._made = 0, 0  # Models.made, when the last two optimizers began; what is older belongs to an earlier trial
        self._weights_bytes: int | None = None  # None: the optimizers have changed since they were measured
        self._census_at_step: int | None = CENSUS_AFTER_STEPS
        self._has_tried_census = False
        self._outline: Census | None = None

    def note(self, optimizer: Any) -> None:
        key = id(optimizer)
        if key not in self._stepping:
            if key not in self._has_stepped:
                self._stepping.clear()
                self._made = self._made[1], self._models.made
            self._has_stepped[key] = self._stepping[key] = optimizer
            self._weights_bytes = None

    def wants_first_census(self, steps: int) -> bool:
        return not self._has_tried_census and steps >= CENSUS_AFTER_STEPS

    def update(self, steps: int, floors: Sizes) -> None:
        """Does one piece of work at most, to keep the pause short. Only the first census cannot wait."""
        has_new_optimizer = self._has_tried_census and self._weights_bytes is None
        is_stale = has_new_optimizer or self.has_moved(floors)
        if self._has_tried_census and not ((is_stale or self._census_at_step) and self.is_rested()):
            return
        began, measured_floors = time.thread_time(), self._floors
        try:
            if self.wants_first_census(steps) or (self._outline and steps >= (self._census_at_step or 0)):
                self._take_census(steps, floors)
            elif self._census_at_step and not self._outline and not has_new_optimizer:
                self._outline = _census.outline(self._torch, self._models.everything())
            elif self._has_tried_census and is_stale:
                measured_floors = floors
                self._measure(steps)
        finally:
            self.measured(measured_floors, began)

    def _take_census(self, steps: int, floors: Sizes) -> None:
        outline, self._outline, self._census_at_step, self._has_tried_census = self._outline, None, None, True
        found = self._models.everything()
        if self._models.was_built_unseen(found):
            _faults.missing(HOOK, "the model was built before attach()")
        else:
            outline = outline or _census.outline(self._torch, found)
            self.census = _census.at_step_end(self._torch, found, outline, steps, floors)

    def _measure(self, steps: int) -> None:
        found = self._models.trained_by(list(self._stepping.values()), made_since=self._made[0])
        weights_bytes, sizes = _census.model_bytes(self._torch, found)
        before_bytes = sum((self.sizes or sizes).values())
        if self._weights_bytes is None or weights_bytes <= (1 + CHANGE_SHARE) * self._weights_bytes:
            self._weights_bytes, self.sizes = weights_bytes, sizes
        if self._census_at_step is None and abs(sum(self.sizes.values()) - before_bytes) > CHANGE_SHARE * before_bytes:
            self._census_at_step = steps + 1
