"""Puts events from several nodes in one order, however their wall clocks are set."""

from typing import NamedTuple

DRIFT = 1e-4  # two clocks part by at most this share of the time that passes
REBOOT_SECONDS = 60.0  # a monotonic clock that went back further than this has started afresh


class Instant(NamedTuple):
    node: str
    seconds: float  # on that node's monotonic clock


class NodeClocks:
    """A report takes time to come, but never less than none. So the quickest one shows how the two clocks differ."""

    def __init__(self) -> None:
        self._offsets: dict[str, tuple[float, float]] = {}  # and the node's time at its last report

    def note(self, sent: Instant, heard_seconds: float) -> None:
        offset = heard_seconds - sent.seconds
        known, last_seconds = self._offsets.get(sent.node, (offset, sent.seconds))
        if sent.seconds > last_seconds - REBOOT_SECONDS:
            offset = min(offset, known + DRIFT * max(0.0, sent.seconds - last_seconds))
        self._offsets[sent.node] = offset, sent.seconds

    def seconds_of(self, instant: Instant) -> float:
        """On the collector's clock."""
        return instant.seconds + self._offsets.get(instant.node, (0.0,))[0]
