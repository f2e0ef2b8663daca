"""The collector on one core, under real gRPC streams at 1 Hz, with analysis, history and a scrape every 15 s."""

import asyncio
import contextlib
import gzip
import os
import random
import re
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace

import aiohttp
import psutil
import uvloop
from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.fleet_load import GIB, RANKS_PER_NODE, STEPS_PER_SECOND, Node, make_nodes
from benchmarks.light_stream import light_stream
from benchmarks.machine import MIB, cpu_seconds
from benchmarks.table import Row, figure, spread
from support.host import Collector, Host
from support.programs import free_port

SCRAPE_SECONDS = 15
ROUNDS = 18  # long enough for history to store every live job once
LEAKS = 5
RANK = 3  # the place on its node of a rank that leaks or dies
LEAKED_BYTES = 23 * GIB  # by the end: four fifths of a rank's headroom


@dataclass
class Outcome:
    core_shares: list[float] = field(default_factory=list)  # between scrapes
    scrape_seconds: list[float] = field(default_factory=list)
    oom_seconds: list[float] = field(default_factory=list)
    rss_bytes: int = 0
    sent: int = 0
    on_time: int = 0
    first_scrape: bytes = b""  # once all have connected
    text: str = ""  # the last
    leaks: set[tuple[str, str]] = field(default_factory=set)  # job and rank
    warned: set[str] = field(default_factory=set)  # jobs


def _counter(text: str, name: str) -> int:
    return int(float(text.rpartition(f"\nrankmem_collector_{name}_total ")[2].split()[0]))


def measure(quick: bool) -> Iterator[Row]:
    if quick:
        yield from _rows(
            "Collector", _run(4, one_job=False, settle=1, rounds=1, scrape_seconds=2), 4, judge_leaks=False
        )
        return
    growth = {nodes: _run(nodes, one_job=False, settle=15, rounds=2) for nodes in (20, 200)}
    for one_job in (True, False):
        outcome = growth[2048] = _run(2048, one_job=one_job, settle=60, rounds=ROUNDS)
        yield from _rows(f"Collector, 16,384 ranks as {'one job' if one_job else '2,048 jobs'}", outcome, 2048)
    yield Row("Collector", "The same scrape through prometheus-client", "", "", _plain_scrape(outcome.text))
    yield from _growth_rows(growth)


def _rows(part: str, outcome: Outcome, nodes: int, *, judge_leaks: bool = True) -> Iterator[Row]:
    shares, scrapes = [100 * each for each in outcome.core_shares], outcome.scrape_seconds
    shed_at_start = _counter(gzip.decompress(outcome.first_scrape).decode(), "shed_reports")
    shed, taken, quiet = (_counter(outcome.text, name) for name in ("shed_reports", "reports", "quiet_reports"))
    yield Row(part, "CPU", "One core", spread(shares, "%"), met=max(shares) < 100)
    yield Row(part, "Memory (RSS)", "≤ 1 GiB", f"{outcome.rss_bytes // MIB} MiB", met=outcome.rss_bytes <= GIB)
    dropped = outcome.sent - taken - shed_at_start
    reports = f"{dropped:,} dropped of {outcome.sent:,}; {quiet / taken:.0%} had no news"
    start = f"{shed_at_start:,} shed while the agents connected; {outcome.sent - outcome.on_time:,} sent late"
    yield Row(part, "Reports", "None dropped", reports, start, met=not dropped and shed == shed_at_start)
    series = outcome.text.count("\nrankmem_")
    yield Row(part, f"A scrape of {series:,} series", "≤ 1 s", spread(scrapes, "s"), met=max(scrapes) <= 1)
    if judge_leaks:
        found = set(
            re.findall(r'^rankmem_rank_oom_eta_seconds{job_id="(.*?)",rank="(\d+)"', outcome.text, re.MULTILINE)
        )
        right = found == outcome.leaks and outcome.warned == {job for job, _ in outcome.leaks}
        result = f"{len(found & outcome.leaks)} of {len(outcome.leaks)} found, {len(found - outcome.leaks)} false"
        yield Row(part, "Hidden leaks", "Exactly those", result, met=right)
    if len(waits := sorted(outcome.oom_seconds)) > 1:
        late = waits[-(-len(waits) * 99 // 100) - 1]
        result = f"{figure(late)} s; all {len(waits)}: {spread(waits, 's')}"
        yield Row("Latency", "Fatal OOM to Alertmanager, 99th percentile", "≤ 2 s", result, met=late <= 2)


def _growth_rows(outcomes: dict[int, Outcome]) -> Iterator[Row]:
    before = None
    for nodes, outcome in outcomes.items():
        each = (sum(outcome.core_shares) / len(outcome.core_shares) / nodes, outcome.rss_bytes / nodes)
        result = f"{spread((100 * share for share in outcome.core_shares), '%')}, {outcome.rss_bytes // MIB} MiB"
        linear = before and each[0] <= before[0] and each[1] <= before[1]
        yield Row("Growth", f"{nodes * RANKS_PER_NODE:,} ranks", "No worse than linear", result, met=linear)
        before = each


def _plain_scrape(text: str) -> str:
    families = list(text_string_to_metric_families(text))
    began = time.process_time()
    generate_latest(SimpleNamespace(collect=lambda: families))
    return f"{figure(time.process_time() - began)} s of CPU to write it, with its samples already made"


def _run(nodes: int, *, one_job: bool, settle: int, rounds: int, scrape_seconds: int = SCRAPE_SECONDS) -> Outcome:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cores, port = sorted(os.sched_getaffinity(0)), free_port()
    with contextlib.closing(Host("benchmark", real_gpu=False, gpus=0)) as host:
        try:
            os.sched_setaffinity(0, cores[:1])  # which the collector inherits, with all its threads
            collector = host.collector("--alertmanager", f"http://127.0.0.1:{port}")
            os.sched_setaffinity(0, cores[1:] or cores)
            load = _Load(collector, make_nodes(nodes, one_job=one_job), one_job)
            return uvloop.run(load.run(port, settle, rounds, scrape_seconds))
        finally:
            os.sched_setaffinity(0, cores)


class _Load:
    def __init__(self, collector: Collector, nodes: list[Node], one_job: bool) -> None:
        self._collector, self._outcome = collector, Outcome()
        self._nodes = nodes
        shuffled = random.Random(0).sample(nodes, len(nodes))
        self._leaking, self._doomed = shuffled[:LEAKS], [] if one_job else shuffled[LEAKS : LEAKS + 200]
        self._killed_at: dict[str, float] = {}

    async def run(self, alertmanager_port: int, settle: int, rounds: int, scrape_seconds: int) -> Outcome:
        """The stand-in Alertmanager only notes when each alert arrives."""
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/api/v2/alerts", self._take_alerts)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", alertmanager_port).start()
        began, seconds = time.monotonic(), rounds * scrape_seconds
        sending = asyncio.create_task(self._send_all(began, settle, seconds))
        async with aiohttp.ClientSession(auto_decompress=False) as session:
            await asyncio.sleep(max(0, settle - scrape_seconds))
            await self._scrape(session)  # as a Prometheus that was already there has
            for round_number in range(rounds):
                await asyncio.sleep(began + settle + round_number * scrape_seconds - time.monotonic())
                at, used = time.monotonic(), cpu_seconds(self._collector.process.pid)
                packed = await self._scrape(session)
                self._outcome.scrape_seconds.append(time.monotonic() - at)
                self._outcome.first_scrape = self._outcome.first_scrape or packed
                await asyncio.sleep(at + scrape_seconds - time.monotonic())
                self._outcome.core_shares.append(
                    (cpu_seconds(self._collector.process.pid) - used) / (time.monotonic() - at)
                )
            self._outcome.rss_bytes = psutil.Process(self._collector.process.pid).memory_info().rss
            await sending
            self._outcome.text = gzip.decompress(await self._scrape(session)).decode()
        await runner.cleanup()
        return self._outcome

    async def _scrape(self, session: aiohttp.ClientSession) -> bytes:
        async with session.get(f"{self._collector.url}/metrics", headers={"Accept-Encoding": "gzip"}) as reply:
            return await reply.read()

    async def _send_all(self, began: float, settle: int, seconds: int) -> None:
        nodes, streams = self._nodes, {}
        deaths = {node: settle + place % seconds for place, node in enumerate(self._doomed)}
        for second in range(settle + seconds):
            if second == settle:
                for node in self._leaking:
                    node.leak_bytes[RANK] = LEAKED_BYTES // seconds // STEPS_PER_SECOND
                    identity = node.report.ranks[RANK].identity
                    self._outcome.leaks.add((identity.job_id, str(identity.rank)))
            for place, node in enumerate(nodes):
                if second < place % max(1, settle // 2):  # agents do not all start in one second
                    continue
                due = began + second + place / len(nodes)
                if place % 8 == 0:
                    await asyncio.sleep(due - time.monotonic())
                stream = streams[node] = streams.get(node) or light_stream(self._collector.target)
                if deaths.get(node) == second:
                    node.kill(RANK)
                    self._killed_at[node.report.ranks[RANK].identity.job_id] = time.monotonic()
                stream.receive()
                stream.send(node.advance(due).SerializeToString())
                stream.flush()
                if node in deaths:
                    node.forget_ooms()
                self._outcome.sent += 1
                self._outcome.on_time += time.monotonic() - due < 1
        await asyncio.sleep(2)  # for the last to be read

    async def _take_alerts(self, request: web.Request) -> web.Response:
        for labels in (alert["labels"] for alert in await request.json()):
            if labels["alertname"] == "OutOfMemory" and labels["job_id"] in self._killed_at:
                self._outcome.oom_seconds.append(time.monotonic() - self._killed_at.pop(labels["job_id"]))
            elif labels["alertname"] != "OutOfMemory" and labels["severity"] != "info":
                self._outcome.warned.add(labels["job_id"])
        return web.Response()
