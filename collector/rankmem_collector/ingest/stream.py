"""What is done with each report of one agent's stream."""

import logging

from rankmem_collector.ingest.answers import Answers
from rankmem_collector.ingest.checks import check
from rankmem_collector.ingest.glance import Glance
from rankmem_collector.ingest.lateness import Lateness
from rankmem_collector.ingest.lull import Lull
from rankmem_collector.metrics.health import Health
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_core.clocks import Instant, NodeClocks
from rankmem_proto.v1.collector_pb2 import CollectorMessage, NodeReport

log = logging.getLogger(__name__)


class Stream:
    """A message that is no valid report raises DecodeError or ValueError."""

    def __init__(self, fleet: Fleet, health: Health, lateness: Lateness) -> None:
        self._fleet, self._health, self._lateness = fleet, health, lateness
        self._lull, self._answers, self._clocks = Lull(), Answers(fleet), NodeClocks()
        self._node = ""
        self._analysed_at = 0.0

    def glance(self, data: bytes) -> Glance | None:
        """None in a small fleet, which has time for every report."""
        return Glance(data) if self._fleet.lull_seconds else None

    def can_pass_over(self, glance: Glance) -> bool:
        """A report with no news, or, once the collector has fallen behind, one with only samples."""
        fleet, now = self._fleet, self._fleet.clock()
        sent = Instant(self._node, glance.seconds + glance.age_seconds)
        self._clocks.note(sent, now)
        is_late = self._lateness.add(now - self._clocks.seconds_of(sent))
        if self._lull.covers(glance, fleet.lull_seconds):
            self._health.reports.inc()
            self._health.quiet.inc()
            return True
        if is_late and not glance.has_events and now - self._analysed_at < fleet.lull_seconds:
            self._health.shed.inc()
            return True
        return False

    def pass_over(self, glance: Glance) -> CollectorMessage | None:
        self._fleet.hear(self._node, glance.age_seconds)
        return self._answers.to_passed_over(glance.sequence)

    def analyse(self, data: bytes, glance: Glance | None) -> CollectorMessage:
        report, jobs = NodeReport.FromString(data), set[Job]()
        check(report)
        if glance:
            self._lull.begin(glance, report)
        try:
            jobs = self._fleet.ingest(report)
            self._health.reports.inc()
        except Exception:  # acknowledged all the same, or the agent would send it for ever
            self._health.refused.inc()
            log.exception("could not take in a report from %r", report.node)
        self._node, self._analysed_at = report.node, self._fleet.clock()
        return self._answers.to_analysed(report, jobs)
