"""Feeds recordings to real agents, which report to a real collector over gRPC."""

import asyncio
import zlib
from collections.abc import Sequence
from pathlib import Path

import click
from google.protobuf.json_format import ParseError

from rankmem_agent import recording
from rankmem_cli.past.timelines import with_timelines
from rankmem_cli.wiring import Wiring, wired
from rankmem_client.client import Client
from rankmem_collector.query import find_jobs
from rankmem_collector.service import CollectorSettings
from rankmem_core.report.job import JobReport
from rankmem_proto.v1.observation_pb2 import Observation
from rankmem_proto.v1.query_pb2 import JobsRequest

PAUSE_SECONDS = 3.0  # between two rounds of a job


def load(path: Path) -> list[Observation]:
    try:
        observations = recording.read(path)
    except (OSError, EOFError, zlib.error, ParseError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not a whole recording from `rankmem run --record`"
        raise click.ClickException(f"cannot read {path}: {reason}") from None
    if not observations:
        raise click.ClickException(f"cannot read {path}: it holds no samples")
    return observations


async def play_once(
    recordings: Sequence[Sequence[Observation]], settings: CollectorSettings, *, timelines: bool = False
) -> list[JobReport]:
    """Returns the jobs that were run, and not their neighbours."""
    async with wired(settings) as wiring:
        assert wiring.own
        for number, observations in enumerate(recordings, 1):
            await _play(observations, f"node-{number}", wiring, real_time=False)
        run_ids = dict.fromkeys(run_id for job in wiring.own.fleet.jobs() for run_id in job.run_ids if run_id)
        jobs = [job for run_id in run_ids for job in find_jobs(wiring.own.fleet, JobsRequest(run_id=run_id))]
        client = Client(collector=wiring.collectors, trust=wiring.trust)
        return await asyncio.to_thread(with_timelines, jobs, client) if timelines else jobs


async def loop(recordings: Sequence[Sequence[Observation]], settings: CollectorSettings) -> None:
    async def again_and_again(observations: Sequence[Observation], node: str) -> None:
        while True:
            await _play(observations, node, wiring, real_time=True)
            await asyncio.sleep(PAUSE_SECONDS)

    async with wired(settings) as wiring:
        assert wiring.own
        url = wiring.own.http_url
        click.echo(f"Playing in real time until Ctrl-C. The page is at {url}/\nMetrics are at {url}/metrics")
        await asyncio.gather(*(again_and_again(each, f"node-{number}") for number, each in enumerate(recordings, 1)))


async def _play(observations: Sequence[Observation], node: str, wiring: Wiring, *, real_time: bool) -> None:
    async with wiring.agent(node) as agent:
        await agent.follow(recording.play(observations, real_time=real_time), lossless=True)
        agent.leave()
