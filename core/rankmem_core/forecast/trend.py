"""Finds a sustained upward trend in a running minimum. Only shape counts, so it works on seconds and on days."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from msgspec import structs

from rankmem_core.forecast.running_minimum import Moment, Point, RunningMinimum

LEAST_POINTS = 3  # two jumps are two events, not a trend
LEAST_SHARE_OF_A_THIRD = 0.1  # each third of a trend must have this share of its growth
WARM_UP_STEEPNESS = 2.5  # a start this much steeper than what follows is warm-up
# A trend speeds up if, cut into equal parts, it grew by more in each part than in the one before.
SPEED_UP_PARTS, SPEED_UP_POINTS = 6, 12  # with fewer parts or points, that happens by chance
SPEED_UP_PER_PART = (1.08, 4.0)  # a lower ratio is noise; a higher one is a steady trend that began late
SPEED_UP_IN_ALL = 2.0  # the least ratio of the last part to the first
# The ratio between neighbouring parts is constant for an exponential and falls for a power. If it grows by more than
# this, the curve is only a chance run of large allocations.
SPEED_UP_RATIO_GROWTH = 1.12


@dataclass(frozen=True)
class Trend:
    cause: str
    grown_bytes: int
    began: Moment
    now: Moment
    samples: int
    points: Sequence[Point]
    bytes_per_second: float
    bytes_per_step: float | None
    speed_up_per_second: float = 0.0  # k, where the rate grows as exp(k * seconds)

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


def find_trend(minimum: RunningMinimum, cause: str, least_bytes: float) -> Trend | None:
    """The longest stretch up to now that rose throughout, with no warm-up at its start."""
    if len(minimum.points) <= LEAST_POINTS or minimum.grown_bytes < least_bytes:
        return None
    stretches = _stretches(minimum, least_bytes)
    for first, curve in stretches:
        if curve.is_sustained() or curve.speed_up():
            # The tail of a warm-up can hide a speed-up, so the next two starting points are tried too.
            for later_first, later in ((first, curve), *islice(stretches, 2)):
                if speed_up := later.speed_up():
                    return _measure(cause, minimum, later_first, later, speed_up)
            return _measure(cause, minimum, first, curve, None)
    return None


def _stretches(minimum: RunningMinimum, least_bytes: float) -> "Iterator[tuple[int, _Curve]]":
    """The curve up to now from each point that could begin a trend, with that point's index; the longest first."""
    positions = [_position(point.since) for point in minimum.points]
    levels = [point.level_bytes for point in minimum.points]
    for first in range(1, len(levels) - LEAST_POINTS + 1):
        if levels[-1] - levels[first - 1] < least_bytes or positions[-1] <= positions[first]:
            return
        rate = (levels[-1] - levels[first]) / (positions[-1] - positions[first])
        first_bytes = levels[first] - levels[first - 1]
        gap = positions[first + 1] - positions[first]
        if first_bytes <= WARM_UP_STEEPNESS * rate * gap:
            # After a flat stretch, assume that the first increase took about as long as the second.
            lead_in = max(first_bytes / rate, gap * min(1, first_bytes / (levels[first + 1] - levels[first])))
            start = max(positions[first - 1], positions[first] - lead_in)
            yield first, _Curve([start, *positions[first:]], levels[first - 1 :], _position(minimum.now))


def _position(moment: Moment) -> float:
    """Steps if there are any, else seconds. Measured in steps, a leak stays straight across a pause."""
    return moment.seconds if moment.steps is None else moment.steps


class _Curve:
    """Part of a running minimum, with straight lines between its points."""

    def __init__(self, positions: list[float], levels: list[int], end: float) -> None:
        self.positions, self.levels, self.end = positions, levels, end

    def parts(self, number: int) -> list[float]:
        """How much it rose in each of so many equal stretches."""
        start = self.positions[0]
        marks = [self._level_at(start + (self.end - start) * part / number) for part in range(number + 1)]
        return [later - earlier for earlier, later in pairwise(marks)]

    def is_sustained(self) -> bool:
        grown_bytes = self.levels[-1] - self.levels[0]
        return min(self.parts(3)) >= LEAST_SHARE_OF_A_THIRD * grown_bytes and self._largest_jump_share() <= 0.5

    def speed_up(self) -> float | None:
        """The ratio of the last part's growth to that of the part before, or None unless the curve speeds up."""
        if len(self.levels) <= SPEED_UP_POINTS or self._largest_jump_share() > 0.25:
            return None
        parts, (least, most) = self.parts(SPEED_UP_PARTS), SPEED_UP_PER_PART
        if not all(0 < least * earlier <= later <= most * earlier for earlier, later in pairwise(parts)):
            return None
        ratios = [later / earlier for earlier, later in pairwise(parts)]
        smooth = all(later <= SPEED_UP_RATIO_GROWTH * earlier for earlier, later in pairwise(ratios))
        return ratios[-1] if smooth and parts[-1] >= SPEED_UP_IN_ALL * parts[0] else None

    def _largest_jump_share(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.levels)) / (self.levels[-1] - self.levels[0])

    def _level_at(self, position: float) -> float:
        after = bisect_right(self.positions, position)
        if after == len(self.positions):
            return self.levels[-1]
        share = (position - self.positions[after - 1]) / (self.positions[after] - self.positions[after - 1])
        return self.levels[after - 1] + share * (self.levels[after] - self.levels[after - 1])


def _measure(cause: str, minimum: RunningMinimum, first: int, curve: _Curve, speed_up: float | None) -> Trend | None:
    points, now, span = minimum.points[first:], minimum.now, curve.end - curve.positions[0]
    # The rate is that of the later part, measured from point to point so that bursts are counted whole.
    skipped = bisect_right(curve.positions, curve.end - span * (1 / SPEED_UP_PARTS if speed_up else 2 / 3)) - 2
    recent = points[min(max(skipped, 0), len(points) - 2) :]
    settled = [point for point in recent if minimum.has_settled(point)]
    start, last = recent[0], settled[-1] if len(settled) > 1 else recent[-1]
    distance, seconds = _position(last.since) - _position(start.since), now.seconds - start.since.seconds
    if distance <= 0 or seconds <= 0:
        return None
    seconds_per_position = seconds / (curve.end - _position(start.since))
    longest_wait = max(_position(later.since) - _position(earlier.since) for earlier, later in pairwise(recent))
    overdue = max(0.0, curve.end - _position(recent[-1].since) - longest_wait)
    rate = (last.level_bytes - start.level_bytes) / (distance + overdue) * math.sqrt(speed_up or 1)
    lead_in = _position(points[0].since) - curve.positions[0]
    began = structs.replace(
        points[0].since,
        seconds=points[0].since.seconds - lead_in * seconds_per_position,
        steps=None if now.steps is None else round(curve.positions[0]),
    )
    return Trend(
        cause=cause,
        grown_bytes=curve.levels[-1] - curve.levels[0],
        began=began,
        now=now,
        samples=minimum.samples - points[0].sample,
        points=points,
        bytes_per_second=rate / seconds_per_position,
        bytes_per_step=None if now.steps is None else rate,
        speed_up_per_second=math.log(speed_up or 1) / (span / SPEED_UP_PARTS * seconds_per_position),
    )
