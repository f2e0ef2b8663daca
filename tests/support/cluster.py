"""A collector's state in this process, and made-up reports for it."""

import itertools

from rankmem_collector.query import find_jobs
from rankmem_collector.state.fleet import Fleet
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.collector_pb2 import NodeReport, OomEvent, RankCard, RankReport
from rankmem_proto.v1.machine_pb2 import Card, Cards
from rankmem_proto.v1.query_pb2 import JobsRequest
from rankmem_proto.v1.rank_pb2 import Allocator, Identity, Oom
from support.reports import as_json
from support.scrape import scrape_text, scraped_samples

GIB = 1 << 30


class Cluster:
    """A fleet whose clocks move only when the test says so."""

    def __init__(self):
        self.now = 0.0
        self.fleet = Fleet(Thresholds(), clock=lambda: self.now, wall_clock=lambda: self.now)
        self._sequence = itertools.count(1)

    def hear(self, *ranks, node="a", agent=None):
        gpus = Cards(state=machine_pb2.NVML_STATE_OK, cards=[Card(uuid="GPU-0", total_bytes=40 * GIB)])
        report = NodeReport(node=node, agent_id=agent or node, sequence=next(self._sequence), cards=gpus, ranks=ranks)
        report.monotonic_seconds = report.at = self.now
        self.fleet.ingest(report)
        return report

    def wait(self, seconds, **still_reporting):
        for _ in range(seconds):
            self.now += 1
            for node, ranks in still_reporting.items():
                self.hear(*ranks, node=node)
            self.fleet.sweep()

    def scrape(self):
        return scrape_text(self.fleet)

    def series(self, name="", **labels):
        samples = scraped_samples(self.fleet)
        return [each for each in samples if each.name.startswith(name) and labels.items() <= each.labels.items()]

    def report(self):
        [job] = find_jobs(self.fleet, JobsRequest())
        return job

    def job(self):
        """Its JSON."""
        return as_json(self.report())

    def ranks(self, *keys):
        return [tuple(rank[key] for key in ("rank", *keys)) for rank in self.job()["ranks"]]


def rank(number, pid, gib=10, job_id="job", program="", capacity_bytes=39 * GIB, **fields):
    allocator = Allocator(allocated_bytes=gib * GIB, reserved_bytes=gib * GIB)
    return RankReport(
        identity=Identity(process_id=str(pid), job_id=job_id, rank=number, program=program),
        uid=1000,
        pid=pid,
        steps=5 if gib else 0,
        cards=[RankCard(gpu_uuid="GPU-0", allocator=allocator, capacity_bytes=capacity_bytes)] if gib else [],
        **fields,
    )


def oom(outcome, oom_id="oom", at=0, **fields):
    """A request for 4 GiB in the sixth step, on a GPU that the rank has filled."""
    sizes = {"requested": 4, "free": 1, "total": 40, "allocated": 38, "reserved": 38}
    fields |= {f"{name}_bytes": gib * GIB for name, gib in sizes.items()}
    return OomEvent(oom=Oom(id=oom_id, at=at, steps=5, device=0, **fields), outcome=f"OUTCOME_{outcome.upper()}")
