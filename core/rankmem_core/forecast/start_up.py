"""Tells a library that is setting itself up from one that leaks.

Kernels load at first use, NCCL makes its communicators, a server captures a graph for each batch size. That rises like
a leak, but it is small, is soon over, and comes between two steps or just after the allocator has filled.
"""

from rankmem_core.forecast.running_minimum import Moment, Staircase
from rankmem_core.forecast.trend import Rise

LARGEST_BYTES, LARGEST_SHARE = 4 << 30, 0.06  # of the card. NCCL on 8 H100s takes 4.3 GB, and vLLM's graphs 1 to 3 GiB
LATEST_SAMPLES, LONGEST_SAMPLES = 120, 600
LONGEST_STEPS = 20
FILLING_SHARE = 0.01


class StartUp:
    def __init__(self) -> None:
        self._steps = Staircase()
        self._most_reserved_bytes = 0
        self._samples_since_news = 0  # of a step, or of the allocator filling

    def add(self, seconds: float, steps: int, reserved_bytes: int, card_bytes: int) -> None:
        is_filling = reserved_bytes > self._most_reserved_bytes + FILLING_SHARE * card_bytes
        self._samples_since_news = 0 if is_filling or steps > self._steps.level_bytes else self._samples_since_news + 1
        self._most_reserved_bytes = reserved_bytes if is_filling else self._most_reserved_bytes
        self._steps.add(steps, Moment(seconds))

    def explains(self, rise: Rise, card_bytes: int) -> bool:
        steps = self._steps.level_bytes - self._steps.least_since(rise.stairs[0].since.seconds)
        return (
            rise.grown_bytes <= max(LARGEST_BYTES, LARGEST_SHARE * card_bytes)
            and steps < LONGEST_STEPS
            and rise.samples <= LONGEST_SAMPLES
            and self._samples_since_news - rise.samples <= LATEST_SAMPLES
        )
