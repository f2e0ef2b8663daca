"""Which rank is nearest to running out. Users read "fullest"."""

import math
from collections.abc import Iterable

from rankmem_core.report.job import JobReport, ReportedRank


def tightness(headroom_bytes: int | None, need_bytes: int | None) -> tuple[float, int]:
    """Sorts the least headroom first. The greater need decides a tie, and where headroom is not known."""
    return math.inf if headroom_bytes is None else headroom_bytes, -(need_bytes or 0)


def tightest_first(ranks: Iterable[ReportedRank]) -> list[ReportedRank]:
    return sorted(ranks, key=_order)


def tightest_rank(job: JobReport) -> ReportedRank | None:
    return min(job.ranks, key=_order, default=None)


def _order(rank: ReportedRank) -> tuple[float, ...]:
    """Ranks that use no GPU come last, by their host memory."""
    host_bytes = 0 if rank.need_bytes else rank.host_bytes or 0
    return *tightness(rank.headroom_bytes, rank.need_bytes), -host_bytes, rank.rank
