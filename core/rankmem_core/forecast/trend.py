"""Finds a sustained rise in a staircase. Only shape counts here, so it works alike on seconds and on days."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from rankmem_core.forecast.running_minimum import Moment, Stair, Staircase

LEAST_STAIRS = 3  # two jumps are two events, not a trend
LEAST_SHARE_OF_A_THIRD = 0.1
WARM_UP_STEEPNESS = 2.5  # a start this much steeper than what follows is warm-up
SPEED_UP_PARTS, SPEED_UP_STAIRS = 6, 12  # so many parts do not each outdo the last by chance
SPEED_UP_PER_PART = (1.08, 4.0)  # less is noise; more is a steady rise that began late
SPEED_UP_IN_ALL = 2.0
SPEED_UP_JERK = 1.12  # powers and exponentials never speed up more sharply than they just did; luck does


@dataclass(frozen=True)
class Rise:
    cause: str
    grown_bytes: int
    began: Moment
    now: Moment
    samples: int
    stairs: Sequence[Stair]
    bytes_per_second: float
    bytes_per_step: float | None
    speed_up_per_second: float = 0.0  # the rate's own relative rate of growth

    @property
    def seconds(self) -> float:
        return self.now.seconds - self.began.seconds

    @property
    def steps(self) -> int | None:
        return None if self.now.steps is None or self.began.steps is None else self.now.steps - self.began.steps

    def bytes_after(self, seconds: float) -> float:
        if not self.speed_up_per_second:
            return self.bytes_per_second * seconds
        growth = math.expm1(min(self.speed_up_per_second * seconds, 50))
        return self.bytes_per_second * growth / self.speed_up_per_second


def find_rise(staircase: Staircase, cause: str, least_bytes: float) -> Rise | None:
    """The longest recent stretch that rose throughout, with no warm-up at its start."""
    if len(staircase.stairs) <= LEAST_STAIRS or staircase.height_bytes < least_bytes:
        return None
    stretches = _stretches(staircase, least_bytes)
    for first, curve in stretches:
        if curve.is_sustained() or curve.speed_up():
            # The last of a warm-up can hide a speed-up, so slightly later starts get a look too.
            for later_first, later in ((first, curve), *islice(stretches, 2)):
                if speed_up := later.speed_up():
                    return _rise(cause, staircase, later_first, later, speed_up)
            return _rise(cause, staircase, first, curve, None)
    return None


def _stretches(staircase: Staircase, least_bytes: float) -> "Iterator[tuple[int, _Curve]]":
    """From each stair that could begin a rise up to now, the longest first."""
    places = [_place(stair.since) for stair in staircase.stairs]
    levels = [stair.level_bytes for stair in staircase.stairs]
    for first in range(1, len(levels) - LEAST_STAIRS + 1):
        if levels[-1] - levels[first - 1] < least_bytes or places[-1] <= places[first]:
            return
        pace = (levels[-1] - levels[first]) / (places[-1] - places[first])
        first_bytes = levels[first] - levels[first - 1]
        gap = places[first + 1] - places[first]
        if first_bytes <= WARM_UP_STEEPNESS * pace * gap:
            # After a flat stretch, the first stair took about as long to build as the second.
            lead_in = max(first_bytes / pace, gap * min(1, first_bytes / (levels[first + 1] - levels[first])))
            start = max(places[first - 1], places[first] - lead_in)
            yield first, _Curve([start, *places[first:]], levels[first - 1 :], _place(staircase.now))


def _place(moment: Moment) -> float:
    """Steps are the steadier clock: a pause for a checkpoint does not bend a leak that is measured in them."""
    return moment.seconds if moment.steps is None else moment.steps


class _Curve:
    def __init__(self, places: list[float], levels: list[int], end: float) -> None:
        self.places, self.levels, self.end = places, levels, end

    def parts(self, number: int) -> list[float]:
        """How much it rose in each of so many equal stretches."""
        start = self.places[0]
        marks = [self._level_at(start + (self.end - start) * part / number) for part in range(number + 1)]
        return [later - earlier for earlier, later in pairwise(marks)]

    def is_sustained(self) -> bool:
        grown_bytes = self.levels[-1] - self.levels[0]
        return min(self.parts(3)) >= LEAST_SHARE_OF_A_THIRD * grown_bytes and self._tallest_share() <= 0.5

    def speed_up(self) -> float | None:
        """The last part's rise over the one before, if each part outdid the last."""
        if len(self.levels) <= SPEED_UP_STAIRS or self._tallest_share() > 0.25:
            return None
        parts, (least, most) = self.parts(SPEED_UP_PARTS), SPEED_UP_PER_PART
        if not all(0 < least * earlier <= later <= most * earlier for earlier, later in pairwise(parts)):
            return None
        ratios = [later / earlier for earlier, later in pairwise(parts)]
        smooth = all(later <= SPEED_UP_JERK * earlier for earlier, later in pairwise(ratios))
        return ratios[-1] if smooth and parts[-1] >= SPEED_UP_IN_ALL * parts[0] else None

    def _tallest_share(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.levels)) / (self.levels[-1] - self.levels[0])

    def _level_at(self, place: float) -> float:
        after = bisect_right(self.places, place)
        if after == len(self.places):
            return self.levels[-1]
        share = (place - self.places[after - 1]) / (self.places[after] - self.places[after - 1])
        return self.levels[after - 1] + share * (self.levels[after] - self.levels[after - 1])


def _rise(cause: str, staircase: Staircase, first: int, curve: _Curve, speed_up: float | None) -> Rise | None:
    stairs, now, span = staircase.stairs[first:], staircase.now, curve.end - curve.places[0]
    # The pace is that of the later part, from stair to stair, so that bursts are counted whole.
    skipped = bisect_right(curve.places, curve.end - span * (1 / SPEED_UP_PARTS if speed_up else 2 / 3)) - 2
    recent = stairs[min(max(skipped, 0), len(stairs) - 2) :]
    settled = [stair for stair in recent if staircase.has_settled(stair)]
    start, last = recent[0], settled[-1] if len(settled) > 1 else recent[-1]
    places, seconds = _place(last.since) - _place(start.since), now.seconds - start.since.seconds
    if places <= 0 or seconds <= 0:
        return None
    seconds_per_place = seconds / (curve.end - _place(start.since))
    longest_wait = max(_place(later.since) - _place(earlier.since) for earlier, later in pairwise(recent))
    overdue = max(0.0, curve.end - _place(recent[-1].since) - longest_wait)
    pace = (last.level_bytes - start.level_bytes) / (places + overdue) * math.sqrt(speed_up or 1)
    lead_in = _place(stairs[0].since) - curve.places[0]
    began = stairs[0].since._replace(
        seconds=stairs[0].since.seconds - lead_in * seconds_per_place,
        steps=None if now.steps is None else round(curve.places[0]),
    )
    return Rise(
        cause=cause,
        grown_bytes=curve.levels[-1] - curve.levels[0],
        began=began,
        now=now,
        samples=staircase.samples - stairs[0].sample,
        stairs=stairs,
        bytes_per_second=pace / seconds_per_place,
        bytes_per_step=None if now.steps is None else pace,
        speed_up_per_second=math.log(speed_up or 1) / (span / SPEED_UP_PARTS * seconds_per_place),
    )
