"""How a job and its OOMs ended, read from its JSON. Another release may have stored it, so any key may be missing."""

from collections.abc import Iterable
from typing import Any

Document = dict[str, Any]

ENDINGS = ("finished", "ended", "failed")  # from best to worst


def last_status(rank: Document) -> int | None:
    status: int | None = rank.get("last_exit_status", rank.get("exit_status"))
    return status


def ending_of(statuses: Iterable[int | None]) -> str:
    """A job is a success only if each of its ranks is known to have exited 0."""
    distinct = set(statuses)
    return "finished" if distinct == {0} else "failed" if distinct - {0, None} else "ended"


def unknown_ooms(job: Document) -> list[Document]:
    """Those whose process has gone, with nothing to tell whether it died of them."""
    return [oom for oom in job.get("ooms") or () if oom.get("outcome") == "unknown"]


def stuck_ooms(job: Document) -> list[Document]:
    """The fatal ones whose process is still alive, and has not finished that step."""
    fatal = [oom for oom in job.get("ooms") or () if oom.get("fatal") and oom.get("pid")]
    if not fatal or job.get("outcome") not in (None, "running"):
        return []
    live = (rank for rank in job.get("ranks") or () if rank.get("state") == "live")
    steps = {(rank.get("node"), rank.get("pid")): rank.get("steps") or 0 for rank in live}
    return [oom for oom in fatal if steps.get((oom.get("node"), oom["pid"]), oom["step"]) < oom["step"]]
