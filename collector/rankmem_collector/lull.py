"""Lets a large fleet's collector spend its time on the nodes where something is happening.

Analysing a report costs about forty times as much as looking it over. So each is looked over, and one in which no
floor sets a record and no rank's room has moved is analysed only now and then.
"""

from typing import NamedTuple

from rankmem_proto.v1.collector_pb2 import NodeReport, RankReport

ANALYSED_RANKS_PER_SECOND = 1100  # about a sixth of a core
LONGEST_LULL_SECONDS = 14.0  # under the usual scrape interval
NEWS_SHARE = 0.04  # of a rank's room: a leak is still analysed over a dozen times before half of the room is gone
LEAST_NEWS_BYTES = 16 << 20


def lull_seconds(ranks: int) -> float:
    """How long a node with no news may go unanalysed. A small fleet has time for every report."""
    seconds = ranks / ANALYSED_RANKS_PER_SECOND
    return min(seconds, LONGEST_LULL_SECONDS) if seconds > 1 else 0.0


def has_events(report: NodeReport) -> bool:
    return report.leaving or any(map(_has_event, report.ranks))


class _Marks(NamedTuple):
    """A rank on a card, as last analysed."""

    floor_bytes: int = 0
    highest_floor_bytes: int = 0
    peak_bytes: int = 0
    capacity_bytes: int = 0
    allowed_bytes: int = -1


class Lull:
    """Of one agent's reports."""

    def __init__(self) -> None:
        self._began = 0.0
        self._cards: dict[tuple[int, int], _Marks] = {}
        self._ram: list[int] = []  # available in each rank's cgroup, and then on the node

    def covers(self, report: NodeReport, longest_seconds: float) -> bool:
        """Whether the report can be passed over. If not, a new lull begins with it."""
        if not longest_seconds:
            return False
        if 0 <= report.monotonic_seconds - self._began < longest_seconds and self._is_quiet(report):
            return True
        self._begin(report)
        return False

    def _is_quiet(self, report: NodeReport) -> bool:
        ranks = report.ranks
        if len(ranks) + 1 != len(self._ram) or report.leaving or _moved(report.host.available_bytes, self._ram[-1]):
            return False
        for place, rank in enumerate(ranks):
            if _has_event(rank) or (self._ram[place] and _moved(rank.cgroup.available_bytes, self._ram[place])):
                return False
            for card in rank.cards:
                allocator = card.allocator
                floor, highest, peak, capacity, allowed = self._cards.get((place, allocator.device), _NEW)
                now = (allocator.step_end if rank.steps else allocator.low).allocated_bytes or floor
                if (
                    now > highest + LEAST_NEWS_BYTES
                    or floor - now > allowed
                    or allocator.new_peak_bytes - peak > allowed
                    or abs(card.capacity_bytes - capacity) > allowed
                ):
                    return False
        return True

    def _begin(self, report: NodeReport) -> None:
        self._began, earlier, self._cards = report.monotonic_seconds, self._cards, {}
        self._ram = [*(rank.cgroup.available_bytes for rank in report.ranks), report.host.available_bytes]
        for place, rank in enumerate(report.ranks):
            for card in rank.cards:
                allocator, key = card.allocator, (place, card.allocator.device)
                before, peak = earlier.get(key, _NEW), allocator.peak_allocated_bytes
                # A long step's end falls in few samples, and the last one holds until the next.
                floor = (allocator.step_end if rank.steps else allocator.low).allocated_bytes or before.floor_bytes
                limit = allocator.cap_bytes or card.capacity_bytes or allocator.device_total_bytes
                allowed = max(LEAST_NEWS_BYTES, int(NEWS_SHARE * (limit - peak)))
                highest = min(max(floor, before.highest_floor_bytes), floor + allowed)
                self._cards[key] = _Marks(floor, highest, peak, card.capacity_bytes, allowed)


_NEW = _Marks()


def _has_event(rank: RankReport) -> bool:
    return bool(rank.ooms) or rank.HasField("exit") or rank.HasField("census")


def _moved(available_bytes: int, before_bytes: int) -> bool:
    return abs(available_bytes - before_bytes) > max(LEAST_NEWS_BYTES, NEWS_SHARE * before_bytes)
