"""StrayContext and ForeignProcess: is someone else holding part of a rank's GPU?"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankmem_core.alerts.hysteresis import Condition, Severity
from rankmem_core.alerts.rules.context import JobContext, condition_for
from rankmem_core.forecast.samples import GpuSample
from rankmem_core.forecast.tracks import GpuTrack, RankTrack
from rankmem_core.processes import name_largest
from rankmem_core.wording import count, size

NAMED_NEIGHBOURS = 2


class _Loss(NamedTuple):
    rank: RankTrack
    gpu: GpuTrack
    lost_bytes: int
    severity: Severity


def stray_context(job: JobContext) -> Iterator[Condition]:
    losses = _losses(job, "StrayContext", job.thresholds.stray_share, lambda sample: sample.stray_bytes)
    if losses:
        rank, gpu, lost_bytes, severity = losses[0]
        summary = (
            f"{rank.describe(gpu)} loses {size(lost_bytes)} to CUDA contexts of the job's other processes"
            f"{_more_ranks(losses)}. Call torch.cuda.set_device(local_rank) before any other CUDA call."
        )
        yield condition_for("StrayContext", severity, rank, gpu, summary, cause="stray_context")


def foreign_process(job: JobContext) -> Iterator[Condition]:
    losses = _losses(job, "ForeignProcess", job.thresholds.foreign_share, lambda sample: sample.other_bytes)
    if losses:
        rank, gpu, lost_bytes, severity = losses[0]
        room = "" if gpu.headroom_bytes is None else f", which leaves it {size(gpu.headroom_bytes)}"
        who = name_largest(gpu.latest.neighbours, NAMED_NEIGHBOURS) or "another process"
        summary = f"{rank.describe(gpu)} loses {size(lost_bytes)} to {who}{room}{_more_ranks(losses)}."
        yield condition_for("ForeignProcess", severity, rank, gpu, summary, cause="other_process")


def _losses(job: JobContext, name: str, share: float, lost: Callable[[GpuSample], int | None]) -> list[_Loss]:
    """The ranks that lose at least `share` of their GPU, the worst first."""
    losses = []
    for rank, gpu in job.working_gpus:
        lost_bytes = lost(gpu.latest)
        if lost_bytes and lost_bytes >= share * (gpu.latest.total_bytes or 0) * (1 - job.easing(name)):
            to_blame = job.is_tight(name, gpu) and lost_bytes > (gpu.headroom_bytes or 0)
            losses.append(_Loss(rank, gpu, lost_bytes, "warning" if to_blame else "info"))
    return sorted(
        losses, key=lambda loss: (loss.severity == "info", loss.rank.rank != job.named_rank(name), -loss.lost_bytes)
    )


def _more_ranks(losses: list[_Loss]) -> str:
    others = len({loss.rank.rank for loss in losses}) - 1
    return f"; the same goes for {count(others, 'more rank')}" if others else ""
