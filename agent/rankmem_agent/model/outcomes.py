"""Follows each OOM of a rank from pending to caught or fatal."""

from collections.abc import Callable

from rankmem_proto.v1 import collector_pb2
from rankmem_proto.v1.collector_pb2 import OomEvent
from rankmem_proto.v1.rank_pb2 import Oom


class Outcomes:
    def __init__(self) -> None:
        self._last: OomEvent | None = None
        self._changed: dict[str, OomEvent] = {}

    def raised(self, oom: Oom) -> None:
        if self._last is None or self._last.oom.id != oom.id:
            self._settle(collector_pb2.OUTCOME_CAUGHT)  # it lived to fail again
            self._last = self._changed[oom.id] = OomEvent(oom=oom, outcome=collector_pb2.OUTCOME_PENDING)
        elif oom.HasField("census") and not self._last.oom.HasField("census"):
            self._last.oom.census.CopyFrom(oom.census)
            self._last.oom.snapshot = oom.snapshot
            self._changed[oom.id] = self._last
        if oom.escaped:
            self._settle(collector_pb2.OUTCOME_FATAL)

    def stepped(self, steps: int) -> None:
        if self._last is not None and steps > self._last.oom.steps:
            self._settle(collector_pb2.OUTCOME_CAUGHT)

    def exited(self, status: int | None) -> None:
        self._settle(collector_pb2.OUTCOME_CAUGHT if status == 0 else collector_pb2.OUTCOME_FATAL)

    def killed(self, oom: Oom, kill: collector_pb2.Kill) -> None:
        self._changed[oom.id] = OomEvent(oom=oom, outcome=collector_pb2.OUTCOME_FATAL, kill=kill)

    def take_changed(self, describe: Callable[[OomEvent], None]) -> list[OomEvent]:
        """`describe` adds the state of the card to an OOM that is being reported for the first time."""
        events, self._changed = list(self._changed.values()), {}
        for event in events:
            if not event.HasField("rank_card"):
                describe(event)
        return events

    def _settle(self, outcome: collector_pb2.Outcome) -> None:
        if self._last is not None and self._last.outcome == collector_pb2.OUTCOME_PENDING:
            self._last.outcome = outcome
            self._changed[self._last.oom.id] = self._last
