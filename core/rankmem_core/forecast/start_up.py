"""Tells a library that is setting itself up from one that leaks.

Kernels load at first use, NCCL makes its communicators, a server captures a graph for each batch size. Non-torch memory
then grows like a leak, but by little, not for long, and soon after a step or after the allocator has filled.
"""

from rankmem_core.forecast.running_minimum import Moment, RunningMinimum
from rankmem_core.forecast.trend import Trend

LARGEST_BYTES, LARGEST_SHARE = 4 << 30, 0.06  # of the GPU. NCCL on 8 H100s takes 4.3 GB, and vLLM's graphs 1 to 3 GiB
LATEST_SAMPLES = 120  # a start-up begins within this many samples of a step, or of the allocator filling
LONGEST_SAMPLES, LONGEST_STEPS = 600, 20
FILLING_SHARE = 0.01  # of the GPU: the allocator is filling when its reserved memory sets a record by this much


class StartUp:
    def __init__(self) -> None:
        self._steps = RunningMinimum()
        self._most_reserved_bytes = 0
        self._quiet_samples = 0  # since a step, or since the allocator was filling

    def add(self, seconds: float, steps: int, reserved_bytes: int, gpu_bytes: int) -> None:
        is_filling = reserved_bytes > self._most_reserved_bytes + FILLING_SHARE * gpu_bytes
        self._quiet_samples = 0 if is_filling or steps > self._steps.level_bytes else self._quiet_samples + 1
        self._most_reserved_bytes = reserved_bytes if is_filling else self._most_reserved_bytes
        self._steps.add(steps, Moment(seconds))

    def explains(self, trend: Trend, gpu_bytes: int) -> bool:
        """Whether a trend in non-torch memory is small, short and early enough to be a start-up."""
        steps = self._steps.level_bytes - self._steps.least_since(trend.points[0].since.seconds)
        return (
            trend.grown_bytes <= max(LARGEST_BYTES, LARGEST_SHARE * gpu_bytes)
            and steps < LONGEST_STEPS
            and trend.samples <= LONGEST_SAMPLES
            and self._quiet_samples - trend.samples <= LATEST_SAMPLES
        )
