"""Gathers a scrape. In a large fleet the lines are made ahead of it, a few at a time, so that it stalls nothing."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rankmem_collector.metrics.jobs import add_events, add_job, add_rank
from rankmem_collector.metrics.nodes import add_cards, add_node
from rankmem_collector.metrics.text import Block, Lines, labels
from rankmem_collector.slicing import in_slices
from rankmem_collector.state.fleet import Fleet, Node
from rankmem_collector.state.job import Job
from rankmem_collector.state.process import Process

IDLE_SECONDS = 0.5  # between two rounds of making lines ahead
BLOCKS_AT_ONCE = 8
STALE_LULLS = 1.5  # lines that were made longer ago are not served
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
        for key, make in self._makers().items():
            made = self._made.get(key)
            is_fresh = made is not None and fleet.clock() - made.at < STALE_LULLS * fleet.lull_seconds
            yield made.block if made and is_fresh else self._make(key, make)
        out, jobs = Lines(), list(fleet.jobs())
        for job in jobs:
            add_events(out, job, fleet)
        for name, node in fleet.nodes.items():
            out.add("node_sample_age_seconds", labels(node=name), fleet.clock() - node.heard_at)
        out.add("collector_jobs", "", sum(job.ended_at is None and not fleet.is_lost(job) for job in jobs))
        out.add("collector_nodes", "", len(fleet.nodes))
        yield out.block()

    async def scrape(self) -> list[Block]:
        return await in_slices(self.blocks())

    async def work_ahead(self) -> None:
        """Goes round once in each lull, at an even pace."""
        fleet = self._fleet
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            if fleet.lull_seconds and fleet.clock() - self._scraped_at < SCRAPED_SECONDS:
                makers, began, seconds = self._makers(), fleet.clock(), fleet.lull_seconds - IDLE_SECONDS
                for place, (key, make) in enumerate(makers.items()):
                    self._make(key, make)
                    if place % BLOCKS_AT_ONCE == 0:
                        await asyncio.sleep(began + seconds * place / len(makers) - fleet.clock())

    def _make(self, key: object, make: Callable[[Lines], None]) -> Block:
        make(out := Lines())
        self._made[key] = _Made(out.block(), self._fleet.clock())
        return self._made[key].block

    def _makers(self) -> dict[object, Callable[[Lines], None]]:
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
        return makers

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
