"""`rankmem report`: the end-of-run summary of a job that another release may have stored."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from rankmem_cli.views.job_list import local_time
from rankmem_cli.views.summary import print_summaries, summary
from rankmem_cli.views.tables import show, size_or_none, table, text
from rankmem_collector.history.records import Document

_LISTS = {"ranks", "alerts", "ooms", "cards", "evidence", "unknowns", "advice"}


class _Lenient(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        return [] if key in _LISTS else None


def print_stored_job(job: Document) -> None:
    job = json.loads(json.dumps(job), object_hook=_Lenient)
    is_unfinished = job["ended_at"] is None
    if is_unfinished and job["outcome"] != "running":
        job["ended_at"] = job["as_of"]  # or the summary would call it still running
    if _can_be_summed_up(job):
        print_summaries([job], stderr=False)
        if not any(oom["first"] for oom in job["ooms"]):  # the summary tells only of an OOM that is marked so
            show(_bare_oom(job))
    else:
        show(_bare_facts(job))
    if is_unfinished:
        later = "" if job["outcome"] == "running" else ". It is no longer heard from, and how it ended is not known"
        show([text(f"This is as of {local_time(job['as_of'])}{later}.")])


def _can_be_summed_up(job: Document) -> bool:
    with contextlib.suppress(TypeError, KeyError, AttributeError, ValueError):
        return bool(list(summary(job)))
    return False


def _bare_facts(job: Document) -> Iterator[RenderableType]:
    """For a record that lacks something that the summary cannot do without."""
    yield text(f"Job {job['job_id']}: {job['outcome']}", "bold")
    sizes = ("peak_allocated_bytes", "headroom_bytes")
    rows = ((rank["rank"], *(size_or_none(rank[key]) for key in sizes)) for rank in job["ranks"])
    yield table(["rank", "peak", "headroom"], rows, words=0)
    for alert in job["alerts"]:
        yield text("  ".join(str(alert[key]) for key in ("severity", "name", "summary") if alert[key]))
    yield from _bare_oom(job)
    yield text("Another release of rankmem stored this job; --json has all of it.")


def _bare_oom(job: Document) -> Iterator[RenderableType]:
    if oom := next((oom for oom in job["ooms"] if oom["fatal"]), None):
        yield text(f"Rank {oom['rank']} ran out ({oom['cause']}). {oom['summary'] or ''}", "bold")
        yield from (text(f"- {advice}") for advice in oom["advice"])
