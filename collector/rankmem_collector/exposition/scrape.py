"""Gathers a scrape. In a large fleet the lines are made ahead of it, a few at a time, so that it stalls nothing."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rankmem_collector.exposition.jobs import add_events, add_job, add_rank
from rankmem_collector.exposition.nodes import add_cards, add_node
from rankmem_collector.exposition.text import Block, Lines, labels
from rankmem_collector.state.fleet import Fleet, Node
from rankmem_collector.state.job import Job
from rankmem_collector.state.process import Process

SLICE_SECONDS = 0.005  # of work, before reports get a turn
AHEAD_SECONDS = 2.0  # between two rounds of making lines ahead
SCRAPED_SECONDS = 300.0  # with no scrape for this long, none are made ahead


class _Made(NamedTuple):
    block: Block
    at: float


class Scraper:
    def __init__(self, fleet: Fleet, worst_ranks: int | None = None) -> None:
        """With `worst_ranks`, a job exports only so many ranks, those in its alerts, and each stage's fullest."""
        self._fleet = fleet
        self._worst_ranks = worst_ranks
        self._made: dict[object, _Made] = {}
        self._scraped_at = -SCRAPED_SECONDS

    def blocks(self) -> Iterator[Block]:
        """Reports may be taken in between two of these."""
        fleet = self._fleet
        self._scraped_at = fleet.clock()
        yield from self._figures(fleet.lull_seconds and fleet.lull_seconds + 2 * AHEAD_SECONDS)
        out, jobs = Lines(), list(fleet.jobs())
        for job in jobs:
            add_events(out, job, fleet)
        for name, node in fleet.nodes.items():
            out.add("node_sample_age_seconds", labels(node=name), fleet.clock() - node.heard_at)
        out.add("collector_jobs", "", sum(job.ended_at is None and not fleet.is_lost(job) for job in jobs))
        out.add("collector_nodes", "", len(fleet.nodes))
        yield out.block()

    async def scrape(self) -> list[Block]:
        return await _in_slices(self.blocks())

    async def work_ahead(self) -> None:
        while True:
            await asyncio.sleep(AHEAD_SECONDS)
            if self._fleet.lull_seconds and self._fleet.clock() - self._scraped_at < SCRAPED_SECONDS:
                await _in_slices(self._figures(self._fleet.lull_seconds))

    def _figures(self, oldest_seconds: float) -> Iterator[Block]:
        fleet = self._fleet
        makers: dict[object, Callable[[Lines], None]] = {
            name: partial(self._add_node, node) for name, node in fleet.nodes.items() if not fleet.is_silent(name)
        }
        for job in fleet.jobs():
            if job.ended_at is None:
                makers[job] = partial(add_job, job=job, fleet=fleet, worst_ranks=self._worst_ranks)
                if self._worst_ranks is None:
                    for name, processes in _by_node(job).items():
                        if not fleet.is_silent(name):
                            makers[job, name] = partial(self._add_ranks, job, processes)
        self._made = {key: made for key, made in self._made.items() if key in makers}
        for key, make in makers.items():
            made = self._made.get(key)
            if made is None or fleet.clock() - made.at >= oldest_seconds:
                make(out := Lines())
                made = self._made[key] = _Made(out.block(), fleet.clock())
            yield made.block

    def _add_node(self, node: Node, out: Lines) -> None:
        add_node(out, node.report)
        if self._worst_ranks is None:
            add_cards(out, node.report)

    def _add_ranks(self, job: Job, processes: list[Process], out: Lines) -> None:
        for process in processes:
            if process.number is not None and not process.track.ended:
                add_rank(out, job, process.track, self._fleet.thresholds)


def _by_node(job: Job) -> dict[str, list[Process]]:
    job.roster.settle()
    nodes = defaultdict(list)
    for process in job.roster.live.values():
        nodes[process.track.node].append(process)
    return nodes


async def _in_slices(blocks: Iterator[Block]) -> list[Block]:
    gathered, until = [], time.monotonic() + SLICE_SECONDS
    for block in blocks:
        gathered.append(block)
        if time.monotonic() > until:
            await asyncio.sleep(0)
            until = time.monotonic() + SLICE_SECONDS
    return gathered
