"""What a series has taken and never given back, at any time scale and in constant memory."""

from bisect import bisect_right
from typing import NamedTuple

STAIR_LIMIT = 48


class Moment(NamedTuple):
    seconds: float
    steps: int | None = None
    turnover_bytes: int | None = None
    allocations: int | None = None
    frees: int | None = None


class Stair(NamedTuple):
    level_bytes: int
    since: Moment  # the series has not been below this level since
    sample: int  # how many samples came before


class _Drop(NamedTuple):
    from_bytes: int
    lasted: int  # samples for which what was given back had been held
    remembered_until: int


class Staircase:
    """Each stair is higher and later than the last. A flat series has one; spikes and flushed buffers leave none."""

    __slots__ = ("_drop", "now", "samples", "stairs")

    def __init__(self) -> None:
        self.stairs: list[Stair] = []
        self.now = Moment(0.0)
        self.samples = 0
        self._drop = _Drop(0, 0, 0)

    @property
    def level_bytes(self) -> int:
        return self.stairs[-1].level_bytes if self.stairs else 0

    @property
    def height_bytes(self) -> int:
        return self.level_bytes - self.stairs[0].level_bytes if self.stairs else 0

    @property
    def crest_bytes(self) -> int:
        """The level, or the top of the last tooth while the series goes up and down."""
        return max(self.level_bytes, self._drop.from_bytes if self.samples <= self._drop.remembered_until else 0)

    def has_settled(self, stair: Stair) -> bool:
        """Whether it has outlasted the stairs that were lately given back."""
        return self.samples > self._drop.remembered_until or self.samples - stair.sample > self._drop.lasted

    def add(self, level_bytes: int, now: Moment) -> None:
        stairs, since, sample, self.now = self.stairs, now, self.samples, now
        from_bytes = stairs[-1].level_bytes if stairs else 0
        self.samples += 1
        if stairs and level_bytes == from_bytes:
            return
        while stairs and stairs[-1].level_bytes > level_bytes:
            _, since, sample = stairs.pop()
        if lasted := self.samples - 1 - sample:
            self._drop = _Drop(from_bytes, lasted, self.samples - 1 + 2 * lasted)
        if not stairs or stairs[-1].level_bytes < level_bytes:
            stairs.append(Stair(level_bytes, since, sample))
        if len(stairs) > STAIR_LIMIT:
            del stairs[min(range(2, len(stairs) - 1), key=self._detail)]

    def least_since(self, seconds: float) -> int:
        place = bisect_right(self.stairs, seconds, key=lambda stair: stair.since.seconds)
        return self.stairs[max(0, place - 1)].level_bytes if self.stairs else 0

    def _detail(self, place: int) -> float:
        """What dropping a stair would blur, against its age: the last minute stays as sharp as the last week."""
        before, after = self.stairs[place - 1], self.stairs[place + 1]
        span = (after.sample - before.sample) / (self.samples - before.sample)
        height = (after.level_bytes - before.level_bytes) / (self.level_bytes - before.level_bytes)
        return max(span, height)
