"""A rank's floor, and the swing from it to the peak, over one kind of loop: training steps, or work with none."""

from rankmem_core.forecast.running_minimum import Moment, Staircase
from rankmem_core.forecast.samples import Level
from rankmem_core.forecast.series import Series
from rankmem_core.forecast.trend import Rise

LOOP_FREES_PER_KEPT = 2.5  # loading with a cast frees one for each, and quantising about two
LEAST_RECORDS = 7
DENSE_RECORDS_SHARE, DENSE_RECORDS_SAMPLES = 0.7, 30
NEW_MODEL_SHARE = 0.02


class Loop:
    def __init__(self) -> None:
        self.floor = Series("leak")  # less `model_gain_bytes`
        self.pinned = Series("leak")  # the floor with the free parts of the blocks that it splits
        self.growth: Rise | None = None
        self.peak_bytes = 0
        self.model_gain_bytes = 0  # what weights, gradients and state have added since they were first measured
        self._model_bytes: int | None = None
        self._records = Series("growth")  # the largest swing so far
        self._swings = Staircase()  # negated, so that it gives the largest swing since any moment
        self._strandings = Staircase()  # likewise
        self._last: tuple[int, int, Moment] | None = None  # floor, peak, and when
        self._exact_peaks = 0  # rises with each sample whose peak is exact, and falls with each other

    def add(self, floor: Level, peak_bytes: int | None, exact: bool, now: Moment, card_bytes: int) -> None:
        self._note_model(floor.model_bytes)
        rest_bytes = max(0, floor.allocated_bytes - self.model_gain_bytes)
        self.floor.add(rest_bytes, now, card_bytes)
        self.pinned.add(rest_bytes + (floor.stranded_bytes or 0), now, card_bytes)
        self._strandings.add(-(floor.stranded_bytes or 0), now)
        if now.steps is None and self.floor.rise and not _is_looping(self.floor.rise):
            self.floor.rise = None
        self._exact_peaks = (
            min(self._exact_peaks + 1, DENSE_RECORDS_SAMPLES) if exact else max(0, self._exact_peaks - 1)
        )
        if self._last is not None:
            # A floor is read early in its sample and a peak late, so a swing is known only one sample later.
            last_floor_bytes, last_peak_bytes, then = self._last
            swing_bytes = max(0, last_peak_bytes - max(last_floor_bytes, floor.allocated_bytes))
            self._swings.add(-swing_bytes, then)
            self._records.add(max(swing_bytes, self._records.staircase.level_bytes), then, card_bytes)
            self.growth = self._records.rise if self._records.rise and self._is_growth(self._records.rise) else None
        self._last = None if peak_bytes is None else (floor.allocated_bytes, peak_bytes, now)
        self.peak_bytes = peak_bytes or 0

    def _note_model(self, model_bytes: int | None) -> None:
        if model_bytes is not None and self._model_bytes is not None:
            self.model_gain_bytes += model_bytes - self._model_bytes
            if abs(model_bytes - self._model_bytes) > NEW_MODEL_SHARE * model_bytes:
                self.forget_peaks()
        self._model_bytes = self._model_bytes if model_bytes is None else model_bytes

    def forget_peaks(self) -> None:
        self._records, self._swings, self._last, self.growth = Series("growth"), Staircase(), None, None

    def swing_bytes(self, since_seconds: float) -> int:
        return -self._swings.least_since(since_seconds)

    def stranded_bytes(self, since_seconds: float) -> tuple[int, int, int]:
        """What was stranded then, what has been since, and how much more it was at its worst."""
        floor, pinned = self.floor.staircase, self.pinned.staircase
        before_bytes = max(0, pinned.least_since(since_seconds) - floor.least_since(since_seconds))
        now_bytes, worst_bytes = pinned.crest_bytes - floor.crest_bytes, -self._strandings.least_since(since_seconds)
        return before_bytes, max(0, now_bytes - before_bytes), max(0, worst_bytes - now_bytes)

    def _is_growth(self, rise: Rise) -> bool:
        """Random lengths set records too, and so does a sampler that drifts into the peak. Both do so rarely."""
        if len(rise.stairs) < LEAST_RECORDS:
            return False
        if min(self._exact_peaks, len(rise.stairs)) >= DENSE_RECORDS_SHARE * min(rise.samples, DENSE_RECORDS_SAMPLES):
            return True
        # Otherwise the steps themselves must be getting bigger, which the allocator's turnover shows exactly.
        first, middle, last = rise.stairs[0].since, rise.stairs[len(rise.stairs) // 2].since, rise.now
        earlier, later = _turnover_per_step(first, middle), _turnover_per_step(middle, last)
        return earlier is not None and later is not None and later - earlier >= rise.grown_bytes / 3


def _turnover_per_step(start: Moment, end: Moment) -> float | None:
    if start.turnover_bytes is None or end.turnover_bytes is None or start.steps is None or end.steps is None:
        return None
    return (end.turnover_bytes - start.turnover_bytes) / (end.steps - start.steps) if end.steps > start.steps else None


def _is_looping(rise: Rise) -> bool:
    """Loading a model, like one slow forward pass, keeps most tensors that it makes. A loop that leaks frees most."""
    start, end = rise.stairs[0].since, rise.now
    if start.frees is None or end.frees is None or start.allocations is None or end.allocations is None:
        return False
    freed = end.frees - start.frees
    kept = end.allocations - start.allocations - freed
    return freed >= LOOP_FREES_PER_KEPT * max(kept, len(rise.stairs) - 1)
