"""What is done with each report of one agent's stream, and what the agent is told."""

import functools
import logging

from rankmem_collector.analysis.alerts import Condition
from rankmem_collector.health import Health
from rankmem_collector.lull import Lull, has_events
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_proto.v1.collector_pb2 import CollectorMessage, NodeReport
from rankmem_proto.v1.rank_pb2 import Risk

log = logging.getLogger(__name__)

ANSWER_SECONDS = 4.0  # an answer costs as much as a quiet report, and an agent waits ten seconds for one
ANSWER_REPORTS = 8  # and stops sending once sixteen are unanswered
_LONGEST_ETA_SECONDS = (1 << 32) - 1


class Intake:
    def __init__(self, fleet: Fleet, health: Health) -> None:
        self._fleet, self._health = fleet, health
        self._lull = Lull()
        self._jobs: set[Job] = set()
        self._analysed_at = self._answered_at = -fleet.lull_seconds
        self._told: list[object] = []
        self._unanswered = 0

    def passes_over(self, report: NodeReport) -> bool:
        """In a large fleet: a report with no news, or, past the collector's capacity, one with only samples."""
        fleet = self._fleet
        if fleet.is_overloaded and fleet.clock() - self._analysed_at < fleet.lull_seconds and not has_events(report):
            self._health.shed.inc()
        elif self._lull.covers(report, fleet.lull_seconds):
            self._health.reports.inc()
            self._health.quiet.inc()
        else:
            return False
        fleet.hear(report)
        return True

    def analyse(self, report: NodeReport) -> CollectorMessage:
        try:
            self._jobs = self._fleet.ingest(report)
            self._health.reports.inc()
        except Exception:  # acknowledged all the same, or the agent would send it for ever
            self._health.refused.inc()
            log.exception("could not take in a report from %r", report.node)
        self._analysed_at = self._fleet.clock()
        return self._answer(report)

    def answer_if_due(self, report: NodeReport) -> CollectorMessage | None:
        self._unanswered += 1
        is_due = self._fleet.clock() - self._answered_at >= ANSWER_SECONDS or self._unanswered >= ANSWER_REPORTS
        return self._answer(report) if is_due or self._warnings() != self._told else None

    def _warnings(self) -> list[object]:
        return [condition.gist for job in self._jobs if (condition := _warning(job))]

    def _answer(self, report: NodeReport) -> CollectorMessage:
        self._answered_at, self._told, self._unanswered = self._fleet.clock(), self._warnings(), 0
        answer = CollectorMessage(sequence=report.sequence)
        for rank in report.ranks if self._told else ():
            process_id = rank.identity.process_id
            job, process = self._fleet.find(report.node, process_id) or (None, None)
            if job and (condition := _warning(job)):
                risk = answer.risks[process_id]
                risk.CopyFrom(_risk(condition))
                risk.print = process is job.roster.first_live  # launchers often show only the first rank's output
        return answer


def _warning(job: Job) -> Condition | None:
    alert = job.alerts.firing.get("OomRisk")
    return alert.condition if alert and alert.condition.severity != "info" else None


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
