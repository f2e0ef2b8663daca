"""GpuUnused and JobStalled: is the job doing anything with its GPUs?"""

from collections.abc import Iterator

from rankmem_core.alerts.hysteresis import Condition
from rankmem_core.alerts.rules.context import JobContext, condition_for
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.forecast.samples import Source
from rankmem_core.forecast.tracks import RankTrack
from rankmem_core.wording import count, duration, size


def gpu_unused(job: JobContext) -> Iterator[Condition]:
    given = [rank for rank in job.live if rank.given_gpus]
    if not given or any(_holds_memory(rank) for rank in job.ranks):
        return
    limits, first = job.thresholds, given[0]
    waited = first.seconds - first.first_seconds
    trains = (first.steps or 0) >= limits.settle_steps
    if waited >= (limits.settle_seconds if trains else limits.unused_seconds):
        doing = f"has taken {count(first.steps or 0, 'step')}" if trains else f"has run for {duration(waited)}"
        summary = f"the job {doing} with nothing on the GPUs that it was given. Was the model moved to the GPU?"
        yield condition_for("GpuUnused", "info", first, None, summary)


def job_stalled(job: JobContext) -> Iterator[Condition]:
    live = job.live
    # A server that waits for requests takes no steps, and has not stalled.
    if not any(rank.steps for rank in live) or not all(_is_idle(rank, job.thresholds) for rank in live):
        return
    gpus = [gpu for rank in live for gpu in rank.gpus.values()]
    held_bytes = sum(gpu.latest.process_bytes or gpu.need_bytes or 0 for gpu in gpus)
    if not held_bytes:
        return
    idle = duration(min(rank.seconds - rank.activity.seconds for rank in live))
    summary = f"the job holds {size(held_bytes)}, but has taken no step and allocated nothing for {idle}"
    if gone := [rank for rank in job.ranks if rank.ended and rank.exit_status != 0]:
        first = min(gone, key=lambda rank: rank.seconds)
        summary += f": {first.describe()} is gone, and the rest may be waiting for it."
        yield condition_for("JobStalled", "warning", first, None, summary)
    else:
        behind = min(live, key=lambda rank: rank.steps or 0)
        yield condition_for("JobStalled", "info", behind, None, f"{summary}, since step {behind.steps or 0}.")


def _holds_memory(rank: RankTrack) -> bool:
    return rank.source is Source.NVML or any(gpu.need_bytes for gpu in rank.gpus.values())


def _is_idle(rank: RankTrack, limits: Thresholds) -> bool:
    patience = max(limits.stall_seconds, limits.stall_pauses * rank.activity.longest_pause_seconds)
    return rank.source is Source.PROBE and rank.seconds - rank.activity.seconds >= patience
