"""What `run` asks the agent that watches its job."""

import itertools
import time

from rankmem_cli.views.plain import say
from rankmem_client.client import Client
from rankmem_core.report.job import JobReport
from rankmem_proto.address import SetupError
from rankmem_proto.v1.query_pb2 import JobsRequest

LAST_REPORTS_SECONDS = 3.0  # for the ranks' ends to reach the collector
LEAST_QUESTIONS = 6  # as well as the time, which a stalled machine could use up with none asked


def announce(socket_path: str, url_query: str) -> None:
    try:
        url = Client(socket_path=socket_path).describe().http_url
        say(f"the page is at {url}/{url_query} and metrics are at {url}/metrics{url_query}")
    except SetupError as error:
        say(f"{error}; the job runs, and the agent keeps trying")


def final_jobs(socket_path: str, run_id: str) -> list[JobReport]:
    """Waits briefly for the jobs to end. The agent relays each question only after its own pending reports."""
    client, request = Client(socket_path=socket_path), JobsRequest(run_id=run_id)
    jobs, began = client.jobs(request), time.monotonic()
    for asked in itertools.count(1):
        is_settled = all(job.ended_at for job in jobs) if jobs else asked >= LEAST_QUESTIONS
        if is_settled or (asked >= LEAST_QUESTIONS and time.monotonic() - began > LAST_REPORTS_SECONDS):
            break
        time.sleep(0.05)
        jobs = client.jobs(request)
    return jobs


def with_their_timelines(jobs: list[JobReport], socket_path: str) -> list[JobReport]:
    from rankmem_cli.past.timelines import with_timelines

    return with_timelines(jobs, Client(socket_path=socket_path))
