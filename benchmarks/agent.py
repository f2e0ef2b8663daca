"""What the agent and its children cost a node with 8 GPUs and 8 ranks, beside nvitop-exporter.

Both look once a second, at the same ranks, over the same seconds. The peer is not scraped meanwhile, which spares it.
"""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import peers
from benchmarks.machine import MIB, cpu_seconds, memory_bytes, simulated_host
from benchmarks.table import Row, spread
from support.host import PYTHON, Host, Started
from support.waiting import wait_for

JOB = Path(__file__).with_name("jobs") / "eight_ranks.py"
PART = "Agent (simulated)"
RANKS = 8
PEER, PEER_PORT = "nvitop-exporter", 5050
SETTLING_SECONDS = 3


def measure(quick: bool) -> Iterator[Row]:
    rounds, seconds = (1, 1) if quick else (5, 10)
    no_peer = "no peer in a quick run" if quick else peers.obstacle()
    with simulated_host() as host:
        collector = host.collector()
        monitors = [host.agent(collector)]
        job = host.start(PYTHON, JOB, env={"RANKMEM_ATTACH": "1"})
        wait_for(lambda: len(collector.series("rankmem_rank_headroom_bytes")) == RANKS, lambda: f"ranks: {job.output}")
        if not no_peer:
            monitors.append(_start_peer(host))
            time.sleep(SETTLING_SECONDS)
        cpu_ms, pss_mib, rss_mib = zip(*(_costs(monitors, seconds) for _ in range(rounds)), strict=True)
        assert job.poll() is None, job.output
    yield _cpu_row(cpu_ms, no_peer)
    yield _memory_row("Memory (PSS)", pss_mib, no_peer)
    # PSS shares the libraries with the collector and the ranks, and so flatters both monitors.
    yield replace(_memory_row("Memory (RSS)", rss_mib, no_peer), target="", met=None)


def _start_peer(host: Host) -> Started:
    flags = ("--bind-address", "127.0.0.1", "--port", str(PEER_PORT), "--interval", "1", "--hostname", host.name)
    peer = peers.start(host, "-m", "nvitop_exporter", *flags)
    wait_for(
        lambda: peers.scrape(host, peer, PEER_PORT).count("\nprocess_gpu_memory_MiB{") == RANKS,
        lambda: f"{PEER} to see the ranks' processes: {peer.output}",
    )
    return peer


def _costs(monitors: list[Started], seconds: float) -> tuple[list[float], ...]:
    """For each monitor, the milliseconds of CPU in a second, and the MiB of PSS and of RSS at the end."""
    before = [cpu_seconds(monitor.pid) for monitor in monitors]
    time.sleep(seconds)
    used = [cpu_seconds(monitor.pid) - start for monitor, start in zip(monitors, before, strict=True)]
    memory = ([memory_bytes(monitor.pid, kind) / MIB for monitor in monitors] for kind in ("pss", "rss"))
    return [each / seconds * 1e3 for each in used], *memory


def _memory_row(what: str, rounds: tuple[list[float], ...], no_peer: str) -> Row:
    ours = [each[0] for each in rounds]
    beside = no_peer or f"{PEER} {spread((peer for _, peer in rounds), 'MiB')}"
    return Row(PART, what, "≤ 70 MiB", spread(ours, "MiB"), beside, max(ours) <= 70)


def _cpu_row(rounds: tuple[list[float], ...], no_peer: str) -> Row:
    what, target, ours = "CPU each second", "≤ 0.5× the peer's", spread((each[0] for each in rounds), "ms")
    if no_peer:
        return Row(PART, what, target, ours, no_peer)
    ratios = [own / peer for own, peer in rounds]
    beside = f"{PEER} {spread((peer for _, peer in rounds), 'ms')}"
    return Row(PART, what, target, f"{spread(ratios, '×')}: {ours}", beside, statistics.median(ratios) <= 0.5)
