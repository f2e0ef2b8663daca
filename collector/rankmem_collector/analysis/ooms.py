"""A job's OOMs, and the OutOfMemory alert."""

from dataclasses import dataclass
from typing import Literal

from rankmem_collector.analysis.alerts import Condition
from rankmem_collector.analysis.diagnosis import Diagnosis
from rankmem_collector.analysis.figures import OomFigures
from rankmem_collector.analysis.rules.context import about
from rankmem_collector.analysis.tracks import CardTrack, RankTrack
from rankmem_collector.analysis.wording import count, size

Outcome = Literal["pending", "caught", "fatal"]
KEPT_CAUGHT = 100  # a job can catch an OOM at every step; older ones are only counted


@dataclass
class Oom:
    id: str
    at: float
    step: int
    rank: RankTrack
    card: CardTrack | None
    figures: OomFigures
    diagnosis: Diagnosis
    outcome: Outcome = "pending"


class OomLog:
    def __init__(self) -> None:
        self.counts: dict[Outcome, int] = {"caught": 0, "fatal": 0}
        self._by_id: dict[str, Oom] = {}
        self._caught: dict[str, None] = {}

    def get(self, oom_id: str) -> Oom | None:
        return self._by_id.get(oom_id)

    def add(self, oom: Oom) -> None:
        self._by_id[oom.id] = oom

    def settle(self, oom: Oom, outcome: Outcome) -> None:
        """An event may come twice, and an outcome is final."""
        if oom.outcome != "pending" or outcome == "pending":
            return
        oom.outcome = outcome
        self.counts[outcome] += 1
        if outcome == "caught":
            self._caught[oom.id] = None
            if len(self._caught) > KEPT_CAUGHT:
                oldest = next(iter(self._caught))
                del self._caught[oldest], self._by_id[oldest]

    def in_order(self) -> list[Oom]:
        return sorted(self._by_id.values(), key=lambda oom: oom.at)

    def fatal(self) -> list[Oom]:
        return [oom for oom in self.in_order() if oom.outcome == "fatal"] if self.counts["fatal"] else []


def out_of_memory(fatal: list[Oom]) -> Condition:
    first, requested = fatal[0], fatal[0].figures.requested_bytes
    summary = f"{first.rank.describe(first.card)} ran out of memory in step {first.step + 1}"
    summary += f", asking for {size(requested)}. " if requested else ". "
    summary += first.diagnosis.summary
    if later := len({oom.rank.rank for oom in fatal} - {first.rank.rank}):
        summary += f" {count(later, 'more rank')} ran out after it."
    return about("OutOfMemory", "critical", first.rank, first.card, summary, cause=first.diagnosis.cause, proven=True)
