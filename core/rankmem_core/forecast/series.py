"""One figure that may be rising."""

from rankmem_core.forecast.running_minimum import Moment, Staircase
from rankmem_core.forecast.trend import Rise, find_rise

NOISE_SHARE = 0.001  # of the card or the host's limit; a smaller rise is not looked at


class Series:
    def __init__(self, cause: str) -> None:
        self.staircase = Staircase()
        self.rise: Rise | None = None
        self._cause = cause
        self._came_down_from_bytes = 0

    @property
    def seen_before(self) -> bool:
        """It has risen this high before and been given back, as a buffer that fills and flushes is."""
        return self.staircase.level_bytes <= self._came_down_from_bytes

    def add(self, level_bytes: int, now: Moment, whole_bytes: int) -> None:
        if self.rise is not None and level_bytes < self.staircase.level_bytes - self.rise.grown_bytes / 2:
            # The next fill may be sampled a little nearer its top.
            top_bytes = self.staircase.level_bytes + 2 * self.rise.grown_bytes // self.rise.samples
            self._came_down_from_bytes = max(self._came_down_from_bytes, top_bytes)
        self.staircase.add(level_bytes, now)
        is_flat = len(self.staircase.stairs) == 1  # as most are, at every sample
        self.rise = None if is_flat else find_rise(self.staircase, self._cause, NOISE_SHARE * whole_bytes)
