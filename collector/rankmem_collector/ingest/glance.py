"""The few figures of a report that tell whether it has news, read without decoding the rest."""

from collections.abc import Iterator

from rankmem_collector.ingest.columns import columns_type
from rankmem_proto.v1.collector_pb2 import NodeReport, RankCard, RankReport

_Columns = columns_type(
    NodeReport,
    [
        *("sequence", "monotonic_seconds", "age_seconds", "leaving", "host.available_bytes"),
        *(f"ranks.{name}" for name in ("identity", "steps", "ooms", "exit", "census", "cgroup.available_bytes")),
        "ranks.cards.capacity_bytes",
        "ranks.cards.allocator.peak_allocated_bytes",
        "ranks.cards.allocator.low.allocated_bytes",
        "ranks.cards.allocator.step_end.allocated_bytes",
    ],
)


class Glance:
    """`peaks` and `floors` have a figure for each of the report's `used_cards`. A floor that it does not give is 0."""

    def __init__(self, data: bytes) -> None:
        report = _Columns.FromString(data)
        ranks = report.ranks
        cards = ranks.cards
        allocators = cards.allocator
        self.sequence: int = sum(report.sequence[-1:])
        self.seconds: float = sum(report.monotonic_seconds[-1:])
        self.age_seconds: float = sum(report.age_seconds[-1:])
        self.has_events = bool(ranks.ooms or ranks.exit or ranks.census or report.leaving)
        self.rank_count = len(ranks.identity)
        self.ram: list[int] = ranks.cgroup.available_bytes[:] + report.host.available_bytes[:]
        self.capacities: list[int] = cards.capacity_bytes[:]
        self.peaks: list[int] = allocators.peak_allocated_bytes[:]
        steps = ranks.steps[:]
        floors = (allocators.step_end if any(steps) else allocators.low).allocated_bytes[:]
        self.floors: list[int] = floors or [0] * len(self.peaks)
        if len(self.floors) != len(self.peaks) or (any(steps) and not all(steps)):  # whose each is, is not known
            self.floors = [_floor(rank, card) for rank, card in used_cards(NodeReport.FromString(data))]


def used_cards(report: NodeReport) -> Iterator[tuple[RankReport, RankCard]]:
    return ((rank, card) for rank in report.ranks for card in rank.cards if card.allocator.peak_allocated_bytes)


def _floor(rank: RankReport, card: RankCard) -> int:
    return (card.allocator.step_end if rank.steps else card.allocator.low).allocated_bytes
