"""When a rank runs out, given what is rising and how much room is left."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankmem_core.forecast.trend import Rise


@dataclass(frozen=True)
class Forecast:
    rises: Sequence[Rise]  # all eat the same room
    left_bytes: int
    fresh_bytes: int = 0  # growth that is already in `left_bytes`, and too new to be in a rise
    slack_bytes: int = 0  # part of `left_bytes`, but never usable
    strands: bool = False  # the rise counts split blocks that cannot be given back
    against_cap: bool = False
    seen_before: bool = False  # it has been this high before, and came down
    is_start_up: bool = False  # all that rises is a library that is setting itself up

    @property
    def main(self) -> Rise:
        return max(self.rises, key=lambda rise: rise.bytes_per_second)

    @property
    def used_share(self) -> float:
        """Of the room that there was when the rise began."""
        grown_bytes = self.fresh_bytes + sum(rise.grown_bytes for rise in self.rises)
        return grown_bytes / (grown_bytes + self.left_bytes)

    @property
    def eta_seconds(self) -> float:
        usable_bytes = max(0, self.left_bytes - self.slack_bytes)
        soonest, latest = 0.0, usable_bytes / sum(rise.bytes_per_second for rise in self.rises)
        for _ in range(30 if any(rise.speed_up_per_second for rise in self.rises) else 0):
            middle = (soonest + latest) / 2
            enough = sum(rise.bytes_after(middle) for rise in self.rises) >= usable_bytes
            soonest, latest = (soonest, middle) if enough else (middle, latest)
        return latest
