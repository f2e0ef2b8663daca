"""Waits for what a running collector says of a job."""

from support.waiting import wait_for


def job_when(collector, condition, job_id="job"):
    """The job's document, once `condition` holds of it."""

    def found():
        return next((job for job in collector.jobs(job_id=job_id) if condition(job)), None)

    return wait_for(found, lambda: f"another state of {job_id!r} than in {collector.jobs()}")


def has_ended(job):
    return job["ended_at"] is not None


def outcomes(job):
    return [oom["outcome"] for oom in job["ooms"]]
