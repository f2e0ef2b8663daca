"""One figure over time: its running minimum, and the trend in it if there is one."""

from rankmem_core.forecast.running_minimum import Moment, RunningMinimum
from rankmem_core.forecast.trend import Trend, find_trend

NOISE_SHARE = 0.001  # of the GPU or the host's limit; a smaller increase is ignored


class Series:
    def __init__(self, cause: str) -> None:
        self.minimum = RunningMinimum()
        self.trend: Trend | None = None
        self._cause = cause
        self._came_down_from_bytes = 0

    @property
    def seen_before(self) -> bool:
        """Whether the figure has been this high before and come down, like a buffer that fills and is flushed."""
        return self.minimum.level_bytes <= self._came_down_from_bytes

    def add(self, level_bytes: int, now: Moment, whole_bytes: int) -> None:
        if self.trend is not None and level_bytes < self.minimum.level_bytes - self.trend.grown_bytes / 2:
            # The next fill may be sampled a little nearer its top.
            top_bytes = self.minimum.level_bytes + 2 * self.trend.grown_bytes // self.trend.samples
            self._came_down_from_bytes = max(self._came_down_from_bytes, top_bytes)
        self.minimum.add(level_bytes, now)
        is_flat = len(self.minimum.points) == 1  # the usual case, and this runs for every sample
        self.trend = None if is_flat else find_trend(self.minimum, self._cause, NOISE_SHARE * whole_bytes)
