"""`rankmem run`: any launcher, with the probe in every rank."""

import contextlib
import dataclasses
import gc
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from rankmem_cli import daemon, options, report_file
from rankmem_cli.alert_options import alert_flags
from rankmem_cli.commands.probe_dir import probe_folder
from rankmem_cli.history_options import history_flags
from rankmem_cli.running.job import Job, exit_as
from rankmem_cli.trust_options import SECRET_VARIABLES, client_flags
from rankmem_cli.views.plain import printable
from rankmem_collector.alerting.settings import AlertSettings
from rankmem_collector.history.settings import HistorySettings
from rankmem_proto import local_socket
from rankmem_proto.address import ANY_LOCAL_PORT, DEFAULT_SOCKET, Address, SetupError, listening_socket
from rankmem_proto.credentials import Tls, Tokens
from rankmem_proto.trust import ClientTrust, ServerTrust

LAST_REPORTS_SECONDS = 3.0  # for the ranks' ends to reach the collector
FIRST_REPORT_SECONDS = 0.3


@click.command(context_settings={"allow_interspersed_args": False})
@options.report
@options.flag("--job-id", type=options.NAME, metavar="ID", help="The job's name.  [default: from its launcher]")
@options.flag("--collector", type=options.ADDRESSES, help="Where to report; a job on several nodes needs one.")
@options.flag("--socket", "socket_path", default=DEFAULT_SOCKET, metavar="PATH", help="An agent to use if it answers.")
@options.flag("--http", type=options.ADDRESS, default=str(ANY_LOCAL_PORT), help="The page, /metrics.  [default: any]")
@options.node
@options.flag("--record", type=options.PATH, metavar="FILE", help="Keep all samples there, for `rankmem demo FILE`.")
@alert_flags
@history_flags
@client_flags
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    report: Path | None,
    job_id: str | None,
    collector: str | None,
    socket_path: str,
    http: Address,
    node: str,
    record: Path | None,
    alerts: AlertSettings,
    history: HistorySettings | None,
    trust: ClientTrust,
    command: tuple[str, ...],
) -> None:
    """Run a job with the probe in every rank, and sum it up.

    \b
    rankmem run -- torchrun --nproc-per-node 8 train.py
    """
    for path in filter(None, (report, record)):
        report_file.check(path)
    env = {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}
    run_id = secrets.token_hex(8)
    job = Job(command)
    daemon.quieten_grpc()
    logging.disable()  # the terminal is the job's
    jobs: list[dict[str, Any]] = []
    history_problems: list[str] = []
    history = history and dataclasses.replace(history, warn=history_problems.append)
    with contextlib.ExitStack() as monitoring:
        watched, in_address = None, ""
        with _never_in_the_way("cannot monitor this job, so it runs unwatched"), _collecting_no_garbage():
            if record or not local_socket.answers(socket_path):
                from rankmem_cli.running.monitor import ReportsTo, private_monitor
                from rankmem_collector.service import CollectorSettings

                if collector:
                    reports_to: ReportsTo = collector, trust
                else:
                    # The user's own token is never printed.
                    token = trust.token or Tokens(secrets.token_hex(16))
                    in_address = "" if trust.token else f"?token={token.current()[0]}"
                    reports_to = CollectorSettings(None, *_own_pages(http, trust, token), alerts, history)
                socket_path = monitoring.enter_context(private_monitor(node, reports_to, record))
            watched = os.path.abspath(socket_path)
            env = _with_probe(env, watched, run_id, job_id)
            _announce(watched, in_address)
        job.start(env)
        status = job.wait()
        with _never_in_the_way("no summary"):
            if watched:
                jobs = _final_jobs(watched, run_id)
                _show(jobs)
        with _never_in_the_way("the report has no timeline"):
            if watched and jobs and report_file.is_page(report):
                jobs = _with_timelines(jobs, watched)
        with _never_in_the_way("monitoring did not stop cleanly"):
            monitoring.close()
    for problem in history_problems:
        _say(problem)
    with _never_in_the_way("no report"):
        if report:
            report_file.write(report, jobs)
    exit_as(status)


@contextlib.contextmanager
def _never_in_the_way(consequence: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # rich exits when its reader has gone
        _say(f"{consequence}: {str(error) or type(error).__name__}")


@contextlib.contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """The job waits while libraries load, and what they make is never garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(f"rankmem: {printable(text)}", err=True)


def _own_pages(http: Address, trust: ClientTrust, token: Tokens) -> tuple[Address, ServerTrust]:
    # On loopback, a certificate that the user has set up is one for showing to collectors.
    tls = Tls(trust.tls.cert, trust.tls.key, None) if trust.tls and trust.tls.cert and not http.is_loopback else None
    server_trust = ServerTrust(tls, reader_tokens=token, insecure=trust.insecure)
    try:
        listening_socket(http, beyond_loopback=server_trust.may_leave_loopback).close()
    except SetupError as error:
        _say(f"{str(error).partition(';')[0]}; using a free port on loopback")
        return ANY_LOCAL_PORT, ServerTrust(reader_tokens=token)
    return http, server_trust


def _with_probe(env: Mapping[str, str], socket_path: str, run_id: str, job_id: str | None) -> dict[str, str]:
    return {
        "RANKMEM_ATTACH": "1",
        **env,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(probe_folder()), env.get("PYTHONPATH")))),
        "RANKMEM_SOCKET": socket_path,
        "RANKMEM_RUN_ID": run_id,
        **({"RANKMEM_JOB_ID": job_id} if job_id else {}),
    }


def _announce(socket_path: str, in_address: str) -> None:
    from rankmem_cli.client import Client, UnreachableError

    try:
        url = Client(socket_path=socket_path).describe().http_url
        _say(f"the page is at {url}/{in_address} and metrics are at {url}/metrics{in_address}")
    except UnreachableError as error:
        _say(f"{error}; the job runs, and the agent keeps trying")


def _final_jobs(socket_path: str, run_id: str) -> list[dict[str, Any]]:
    from rankmem_cli.client import Client
    from rankmem_proto.v1.query_pb2 import JobsRequest

    began = time.monotonic()
    while True:
        jobs = Client(socket_path=socket_path).jobs(JobsRequest(run_id=run_id))
        waited = time.monotonic() - began
        if all(job["ended_at"] for job in jobs) if jobs else waited > FIRST_REPORT_SECONDS:
            return jobs
        if waited > LAST_REPORTS_SECONDS:
            return jobs
        time.sleep(0.05)


def _with_timelines(jobs: list[dict[str, Any]], socket_path: str) -> list[dict[str, Any]]:
    from rankmem_cli.client import Client
    from rankmem_cli.past.timelines import with_timelines

    return with_timelines(jobs, Client(socket_path=socket_path))


def _show(jobs: list[dict[str, Any]]) -> None:
    from rankmem_cli.views.summary import print_summaries

    if jobs:
        print_summaries(jobs, stderr=True)
    else:
        _say("saw no rank: no process with the probe used CUDA, a process group or an optimizer")
