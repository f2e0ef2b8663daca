"""Lets a large fleet's collector spend its time on the nodes where something is happening.

Analysing a report costs far more than a glance at it. So each gets a glance, and one in which no floor sets a record
and no rank's room has moved is analysed only now and then.
"""

import math
from itertools import compress
from operator import le

from rankmem_collector.ingest.glance import Glance, used_cards
from rankmem_proto.v1.collector_pb2 import NodeReport, RankCard

NEWS_SHARE = 0.04  # of a rank's room: a leak is still analysed over a dozen times before half of the room is gone
LEAST_NEWS_BYTES = 16 << 20


class Lull:
    """Of one agent's reports. It holds the bounds within which each figure is no news."""

    def __init__(self) -> None:
        self._began = math.inf
        self._shape: tuple[int, ...] = ()
        self._floors: list[int] = []
        self._highest_floors: list[int] = []
        self._floors_seconds: list[float] = []  # when each was last in a report that was analysed
        self._least: list[int] = []
        self._most: list[int] = []

    def covers(self, glance: Glance, longest_seconds: float) -> bool:
        """Whether the report can be passed over."""
        is_recent = 0 <= glance.seconds - self._began < longest_seconds
        if glance.has_events or not is_recent or _shape(glance) != self._shape:
            return False
        due_seconds = glance.seconds - longest_seconds
        if min(compress(self._floors_seconds, glance.floors), default=math.inf) <= due_seconds:
            return False  # or with long steps, a lull could always end between two of them
        figures = self._floors_in(glance) + glance.peaks + glance.capacities + glance.ram
        return all(map(le, self._least, figures)) and all(map(le, figures, self._most))

    def begin(self, glance: Glance, report: NodeReport) -> None:
        """Call it with each report that is analysed."""
        if len(glance.floors) != len(self._floors):
            self._floors = self._highest_floors = glance.floors
            self._floors_seconds = [-math.inf] * len(glance.floors)
        self._floors_seconds = [
            glance.seconds if floor else seconds
            for floor, seconds in zip(glance.floors, self._floors_seconds, strict=True)
        ]
        self._began, self._shape, self._floors = glance.seconds, _shape(glance), self._floors_in(glance)
        leeways = [_leeway(card) for _, card in used_cards(report)]
        floors = list(zip(self._floors, self._highest_floors, leeways, strict=True))
        self._highest_floors = [min(max(floor, highest), floor + leeway) for floor, highest, leeway in floors]
        self._least = [floor - leeway for floor, _, leeway in floors]
        self._most = [highest + LEAST_NEWS_BYTES for highest in self._highest_floors]

        leeways += [_leeway(card) for rank in report.ranks for card in rank.cards if card.HasField("capacity_bytes")]
        leeways += [max(LEAST_NEWS_BYTES, int(NEWS_SHARE * available)) for available in glance.ram]
        for figure, leeway in zip(glance.peaks + glance.capacities + glance.ram, leeways, strict=True):
            self._least.append(figure - leeway)
            self._most.append(figure + leeway)

    def _floors_in(self, glance: Glance) -> list[int]:
        """A long step's end falls in few samples, and the last one holds until the next."""
        return [floor or last for floor, last in zip(glance.floors, self._floors, strict=True)]


def _shape(glance: Glance) -> tuple[int, ...]:
    return glance.rank_count, len(glance.peaks), len(glance.capacities), len(glance.ram)


def _leeway(card: RankCard) -> int:
    allocator = card.allocator
    limit_bytes = min(filter(None, (allocator.cap_bytes, card.capacity_bytes, allocator.device_total_bytes)), default=0)
    return max(LEAST_NEWS_BYTES, int(NEWS_SHARE * (limit_bytes - allocator.peak_allocated_bytes)))
