"""Asks the sources of `rankmem jobs` for the jobs that are live, or that ended minutes ago."""

import time
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from rankmem_cli.past.sources import Source
from rankmem_collector.history.records import Document
from rankmem_proto.address import SetupError
from rankmem_proto.v1.query_pb2 import JobsRequest

PATIENCE_SECONDS = 20.0
RECENT_SECONDS = 900.0  # as long as a collector holds a job that has ended
NEWEST_STORED = 200


@runtime_checkable
class LiveSource(Protocol):
    def jobs(self, request: JobsRequest, timeout_seconds: float) -> list[Document]: ...


def current_jobs(sources: Sequence[Source], job_id: str, node: str | None) -> list[Document]:
    """All jobs if `job_id` is empty. With a `node`, only those that have a rank there."""
    live = [source for source in sources if isinstance(source, LiveSource)]
    jobs = _held(live, job_id) if live else [job for source in sources for job in _checkpoints(source, job_id)]
    return [job for job in jobs if node is None or any(rank.get("node") == node for rank in job.get("ranks") or ())]


def _held(sources: Sequence[LiveSource], job_id: str) -> list[Document]:
    found: dict[object, Document] = {}
    failures = []
    for source in sources:
        try:
            for job in source.jobs(JobsRequest(job_id=job_id), PATIENCE_SECONDS):
                processes = tuple((rank.get("node"), rank.get("pid")) for rank in job["ranks"][:1])
                found.setdefault((job["job_id"], processes), job)  # two replicas hold each job
        except SetupError as error:
            failures.append(error)
    if len(failures) == len(sources):
        raise failures[0]
    return [job for job in found.values() if job["ranks"]]


def _checkpoints(folder: Source, job_id: str) -> list[Document]:
    """A `rankmem run` with a collector of its own can be seen only through what it stores."""
    recent = [
        entry["record_id"]
        for entry in folder.entries(NEWEST_STORED)[0]
        if job_id in ("", entry.get("job_id"))
        and (entry.get("outcome") == "running" or (entry.get("as_of") or 0) > time.time() - RECENT_SECONDS)
    ]
    return [job for record_id in recent if (job := folder.record(record_id, with_timeline=False)[0])]
