"""What the page and `rankmem top` draw: a job, or its row in a list, with the verdict and the bars worked out."""

from dataclasses import asdict

from rankmem_collector.history.outcomes import stuck_ooms
from rankmem_collector.history.records import Document, Record
from rankmem_collector.web.stacks import fullest_rank, fullness, need_bytes, stack
from rankmem_collector.web.verdicts import outcome, verdict


def job_view(job: Document) -> Document:
    ranks = job.get("ranks") or []
    return {
        **job,
        "outcome": outcome(job),
        "verdict": asdict(verdict(job)),
        "ranks": [{**rank, "need_bytes": need_bytes(rank), "stack": stack(rank)} for rank in ranks],
        "stuck_ranks": [oom.get("rank") for oom in stuck_ooms(job)],
        "fullest_first": [rank.get("rank") for rank in sorted(ranks, key=fullness)],
    }


def glance(job: Document) -> Document:
    """What a row gains when the whole job is at hand."""
    return {"verdict": asdict(verdict(job)), "stack": stack(fullest_rank(job))}


def job_row(job: Document, record_id: str, as_of: float) -> Document:
    return Record(record_id, None, frozenset(), outcome(job), as_of, job).entry() | glance(job)
