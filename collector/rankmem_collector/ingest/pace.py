"""Sets how often agents report, from the size of the fleet and from how busy the collector is."""

import math
from collections.abc import Callable

from rankmem_proto.v1.collector_pb2 import Pace

QUIET_RANKS_PER_SECOND = 1100  # about a sixth of a core
SLOWEST_QUIET_SECONDS = 14  # under the usual scrape interval
BUSY_SHARE = 0.55  # of the time, for analysis; gRPC, scrapes and history need the rest
# Work beyond that share is a debt. The first second is a burst, such as a large job's rules; more is overload.
FREE_DEBT_SECONDS, MOST_DEBT_SECONDS = 1.0, 3.0


class Pacer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._debt_seconds = 0.0
        self._noted_at = clock()

    def note_work(self, seconds: float) -> None:
        self._debt_seconds = min(self._debt_now_seconds() + seconds, MOST_DEBT_SECONDS)
        self._noted_at = self._clock()

    def pace(self, ranks: int) -> Pace:
        if ranks <= QUIET_RANKS_PER_SECOND:
            return Pace()
        quiet_seconds = min(math.ceil(ranks / QUIET_RANKS_PER_SECOND), SLOWEST_QUIET_SECONDS)
        news_seconds = math.ceil(SLOWEST_QUIET_SECONDS * max(0.0, self._debt_now_seconds() - FREE_DEBT_SECONDS))
        return Pace(quiet_seconds=max(quiet_seconds, news_seconds), news_seconds=news_seconds)

    def _debt_now_seconds(self) -> float:
        return max(0.0, self._debt_seconds - BUSY_SHARE * (self._clock() - self._noted_at))
