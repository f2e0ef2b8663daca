"""Gathers a scrape from the fleet, a node's worth of series at a time."""

from collections import defaultdict
from collections.abc import Iterator

from rankmem_collector.metrics.jobs import add_events, add_job, add_rank
from rankmem_collector.metrics.nodes import add_gpus, add_node
from rankmem_collector.metrics.text import Block, Lines, labels
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_collector.state.process import Process


def blocks(fleet: Fleet, worst_ranks: int | None = None) -> Iterator[Block]:
    """Reports may be taken in between two blocks.

    With `worst_ranks`, a job exports only so many ranks, those in its alerts, and each stage's fullest.
    """
    for name, node in fleet.nodes.items():
        if not fleet.is_silent(name):
            add_node(out := Lines(), node.report)
            if worst_ranks is None:
                add_gpus(out, node.report)
            yield out.block()
    for job in list(fleet.jobs()):
        if job.ended_at is None:
            add_job(out := Lines(), job, fleet, worst_ranks)
            yield out.block()
            if worst_ranks is None:
                yield from _rank_blocks(job, fleet)
    # Alerts come last, so that they are the freshest.
    out, jobs, nodes = Lines(), list(fleet.jobs()), fleet.nodes
    for job in jobs:
        add_events(out, job, fleet)
    for name, node in nodes.items():
        out.add("node_sample_age_seconds", labels(node=name), fleet.clock() - node.heard_at)
    out.add("collector_jobs", "", sum(job.ended_at is None and not fleet.is_lost(job) for job in jobs))
    out.add("collector_nodes", "", len(nodes))
    yield out.block()


def _rank_blocks(job: Job, fleet: Fleet) -> Iterator[Block]:
    job.ranks.settle()
    nodes: dict[str, list[Process]] = defaultdict(list)
    for process in job.ranks.live.values():
        nodes[process.track.node].append(process)
    for name, processes in nodes.items():
        if not fleet.is_silent(name):
            out = Lines()
            for process in processes:
                if process.number is not None and not process.track.ended:
                    add_rank(out, job, process.track, fleet.thresholds)
            yield out.block()
