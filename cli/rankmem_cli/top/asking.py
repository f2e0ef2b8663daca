"""Asks the sources of `rankmem jobs` for the jobs that are live, or that ended minutes ago."""

import time
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from rankmem_cli.past.sources import Source
from rankmem_core.report.job import JobReport
from rankmem_proto.v1.query_pb2 import JobsRequest

PATIENCE_SECONDS = 20.0
RECENT_SECONDS = 900.0  # as long as a collector holds a job that has ended
NEWEST_STORED = 200


@runtime_checkable
class LiveSource(Protocol):
    def jobs(self, request: JobsRequest, timeout_seconds: float) -> list[JobReport]: ...


def current_jobs(sources: Sequence[Source], job_id: str, node: str | None) -> list[JobReport]:
    """All jobs if `job_id` is empty. With a `node`, only those that have a rank there."""
    source = sources[0]  # the data folder comes last, and is the only one if nothing answers
    if isinstance(source, LiveSource):
        jobs = [job for job in source.jobs(JobsRequest(job_id=job_id), PATIENCE_SECONDS) if job.ranks]
    else:
        jobs = _checkpoints(source, job_id)
    return [job for job in jobs if node is None or any(rank.node == node for rank in job.ranks)]


def _checkpoints(folder: Source, job_id: str) -> list[JobReport]:
    """A `rankmem run` with a collector of its own can be seen only through what it stores."""
    recent = [
        entry.record_id
        for entry in folder.entries(NEWEST_STORED)[0]
        if job_id in ("", entry.job_id) and (entry.outcome == "running" or entry.as_of > time.time() - RECENT_SECONDS)
    ]
    return [job for record_id in recent if (job := folder.record(record_id, with_timeline=False)[0])]
