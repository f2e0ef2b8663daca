"""What `run` asks the agent that watches its job."""

import time

from rankmem_cli.client import Client, UnreachableError
from rankmem_cli.views.plain import say
from rankmem_collector.history.records import Document
from rankmem_proto.v1.query_pb2 import JobsRequest

LAST_REPORTS_SECONDS = 3.0  # for the ranks' ends to reach the collector
FIRST_REPORT_SECONDS = 0.3


def announce(socket_path: str, url_query: str) -> None:
    try:
        url = Client(socket_path=socket_path).describe().http_url
        say(f"the page is at {url}/{url_query} and metrics are at {url}/metrics{url_query}")
    except UnreachableError as error:
        say(f"{error}; the job runs, and the agent keeps trying")


def final_jobs(socket_path: str, run_id: str) -> list[Document]:
    began = time.monotonic()
    while True:
        jobs = Client(socket_path=socket_path).jobs(JobsRequest(run_id=run_id))
        waited = time.monotonic() - began
        is_settled = all(job["ended_at"] for job in jobs) if jobs else waited > FIRST_REPORT_SECONDS
        if is_settled or waited > LAST_REPORTS_SECONDS:
            return jobs
        time.sleep(0.05)


def with_their_timelines(jobs: list[Document], socket_path: str) -> list[Document]:
    from rankmem_cli.past.timelines import with_timelines

    return with_timelines(jobs, Client(socket_path=socket_path))
