"""How a job and its OOMs ended."""

from collections.abc import Iterable

from rankmem_core.report.job import JobReport, Outcome, ReportedOom, ReportedRank

_BEST_FIRST: tuple[Outcome, ...] = ("finished", "ended", "failed")


def outcome(job: JobReport) -> Outcome:
    """History's, if the report has it: only a collector knows that a job is lost."""
    return job.outcome or with_oom(ending(job), has_fatal_oom=first_fatal_oom(job) is not None)


def ending(job: JobReport) -> Outcome:
    """The outcome by the job's processes alone, whatever OOMs they had."""
    if job.ended_at is not None:
        return by_exit_status(job.ranks)
    states = {rank.state for rank in job.ranks}
    return "unknown" if "silent" in states and "live" not in states else "running"


def with_oom(ending: Outcome, *, has_fatal_oom: bool) -> Outcome:
    """A job that goes on or finishes after a fatal OOM was restarted, so the OOM is not its outcome."""
    return "oom" if has_fatal_oom and ending not in ("running", "finished") else ending


def by_exit_status(ranks: Iterable[ReportedRank]) -> Outcome:
    """A job is a success only if each of its ranks is known to have exited 0."""
    statuses = {rank.final_status for rank in ranks}
    return "finished" if statuses == {0} else "failed" if statuses - {0, None} else "ended"


def with_missed_ranks(ending: Outcome, job: JobReport, earlier: JobReport) -> Outcome:
    """A restarted collector never hears of a rank that went while it was away, so `earlier` speaks for that one."""
    numbers, processes = {rank.rank for rank in job.ranks}, {(rank.node, rank.pid) for rank in job.ranks if rank.pid}
    at_work = (rank for rank in earlier.ranks if rank.steps or rank.peak_allocated_bytes)
    missed = [rank for rank in at_work if rank.rank not in numbers and (rank.node, rank.pid) not in processes]
    return max(ending, by_exit_status(missed), key=_BEST_FIRST.index) if missed and ending in _BEST_FIRST else ending


def first_fatal_oom(job: JobReport) -> ReportedOom | None:
    return min((oom for oom in job.ooms if oom.fatal), key=lambda oom: not oom.first, default=None)


def unknown_ooms(job: JobReport) -> list[ReportedOom]:
    """The OOMs whose process has gone, with nothing to tell whether it died of them."""
    return [oom for oom in job.ooms if oom.outcome == "unknown"]


def stuck_ooms(job: JobReport) -> list[ReportedOom]:
    """The fatal OOMs whose process is still alive, and has not finished that step."""
    fatal = [oom for oom in job.ooms if oom.fatal and oom.pid]
    if not fatal or outcome(job) != "running":
        return []
    steps = {(rank.node, rank.pid): rank.steps or 0 for rank in job.ranks if rank.state == "live"}
    return [oom for oom in fatal if steps.get((oom.node, oom.pid), oom.step) < oom.step]
