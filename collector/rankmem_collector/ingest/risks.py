"""Which ranks are told that their job is at risk."""

import functools

from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_core.alerts.hysteresis import Condition
from rankmem_proto.v1.collector_pb2 import CollectorMessage, NodeReport
from rankmem_proto.v1.rank_pb2 import Risk

_LONGEST_ETA_SECONDS = (1 << 32) - 1


def warning_of(job: Job) -> Condition | None:
    alert = job.alerts.firing.get("OomRisk")
    return alert.condition if alert and alert.condition.severity != "info" else None


def add_risks(answer: CollectorMessage, report: NodeReport, fleet: Fleet) -> None:
    for rank in report.ranks:
        process_id = rank.identity.process_id
        job, process = fleet.find(report.node, process_id) or (None, None)
        if job and (condition := warning_of(job)):
            risk = answer.risks[process_id]
            risk.CopyFrom(_risk(condition))
            risk.print = process is job.ranks.first_live  # launchers often show only the first rank's output


@functools.lru_cache(maxsize=256)  # a large job's thousands of ranks are all told the same
def _risk(condition: Condition) -> Risk:
    eta = condition.eta_seconds
    return Risk(
        id=f"{condition.severity}/{condition.cause}/{condition.rank}",  # the same on every replica
        severity=condition.severity,
        cause=condition.cause,
        rank=condition.rank,
        eta_seconds=None if eta is None else round(min(max(0, eta), _LONGEST_ETA_SECONDS)),
        summary=condition.summary,
    )
