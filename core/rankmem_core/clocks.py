"""Puts events from several nodes in one order, however their wall clocks are set."""

from typing import NamedTuple

DRIFT = 1e-4  # two clocks part by at most this share of the time that passes
REBOOT_SECONDS = 60.0  # a monotonic clock that went back further than this has started afresh


class Instant(NamedTuple):
    node: str
    seconds: float  # on that node's monotonic clock


class NodeClocks:
    """Each node's offset from the collector's clock. Transit only adds delay, so the least offset seen is the best."""

    def __init__(self) -> None:
        self._offsets: dict[str, tuple[float, float]] = {}  # by node: the offset, and its time at its last report

    def note(self, sent: Instant, heard_seconds: float) -> None:
        offset = heard_seconds - sent.seconds
        known, last_seconds = self._offsets.get(sent.node, (offset, sent.seconds))
        if sent.seconds > last_seconds - REBOOT_SECONDS:
            offset = min(offset, known + DRIFT * max(0.0, sent.seconds - last_seconds))
        self._offsets[sent.node] = offset, sent.seconds

    def seconds_of(self, instant: Instant) -> float:
        """The instant on the collector's clock."""
        return instant.seconds + self._offsets.get(instant.node, (0.0,))[0]


class JobClock:
    """Sample time for a job on many nodes: the time from the job's first report to the latest from any node.

    Old reports from a node that is catching up do not advance it, or a thousand such nodes would make it race.
    """

    def __init__(self) -> None:
        self._clocks = NodeClocks()
        self._began: Instant | None = None
        self._seconds = 0.0

    def advance(self, sent: Instant, heard_seconds: float) -> float:
        """Returns the seconds since the first report."""
        self._clocks.note(sent, heard_seconds)
        began = self._began = self._began or sent
        self._seconds = max(self._seconds, self._clocks.seconds_of(sent) - self._clocks.seconds_of(began))
        return self._seconds
