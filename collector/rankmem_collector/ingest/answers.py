"""What an agent is told: which of its reports have been taken in, and which of its ranks' jobs are at risk."""

import functools
import math

from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_core.alerts.hysteresis import Condition
from rankmem_proto.v1.collector_pb2 import CollectorMessage, NodeReport
from rankmem_proto.v1.rank_pb2 import Risk

ANSWER_GAP_SECONDS = 4.0  # an answer costs as much as a quiet report, and an agent waits ten seconds for one
ANSWER_REPORTS = 8  # and stops sending once sixteen are unanswered
_LONGEST_ETA_SECONDS = (1 << 32) - 1


class Answers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._report, self._jobs = NodeReport(), set[Job]()  # the last that was analysed
        self._answered_at = -math.inf
        self._told: list[object] = []
        self._unanswered = 0

    def to_analysed(self, report: NodeReport, jobs: set[Job]) -> CollectorMessage:
        self._report, self._jobs = report, jobs
        return self._answer(report.sequence)

    def to_passed_over(self, sequence: int) -> CollectorMessage | None:
        self._unanswered += 1
        is_due = self._fleet.clock() - self._answered_at >= ANSWER_GAP_SECONDS or self._unanswered >= ANSWER_REPORTS
        return self._answer(sequence) if is_due or self._warnings() != self._told else None

    def _warnings(self) -> list[object]:
        return [condition.identity for job in self._jobs if (condition := _warning(job))]

    def _answer(self, sequence: int) -> CollectorMessage:
        self._answered_at, self._told, self._unanswered = self._fleet.clock(), self._warnings(), 0
        answer = CollectorMessage(sequence=sequence)
        for rank in self._report.ranks if self._told else ():
            process_id = rank.identity.process_id
            job, process = self._fleet.find(self._report.node, process_id) or (None, None)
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
