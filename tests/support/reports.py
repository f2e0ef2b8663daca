"""Reports as the JSON that users get, and waits for what a running collector says of a job."""

import json

import msgspec

from rankmem_core.report.codec import indented_json
from rankmem_core.report.job import JobReport
from support.waiting import wait_for


def as_json(report):
    return json.loads(indented_json(report))


def from_json(job, kind=JobReport):
    return msgspec.convert(job, kind)


def job_when(collector, condition, job_id="job"):
    """The job's JSON, once `condition` holds of it."""

    def found():
        return next((job for job in collector.jobs(job_id=job_id) if condition(job)), None)

    return wait_for(found, lambda: f"another state of {job_id!r} than in {collector.jobs()}")


def has_ended(job):
    return job["ended_at"] is not None


def outcomes(job):
    return [oom["outcome"] for oom in job["ooms"]]
