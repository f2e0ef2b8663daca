"""An agent's link with no socket: its schedule and its folding."""

from rankmem_agent.uplink.folding import fold
from rankmem_agent.uplink.schedule import Schedule
from rankmem_collector.ingest.pace import SLOWEST_QUIET_SECONDS
from rankmem_proto.v1.collector_pb2 import Pace

SLOWEST = Pace(quiet_seconds=SLOWEST_QUIET_SECONDS)


class Folder:
    def __init__(self, pace=SLOWEST, phase=0.0):
        self.schedule, self._held = Schedule(phase), []
        self.schedule.pace = pace

    def add(self, report, *, awaits_answer=False):
        """Returns what is to be sent now, if anything."""
        self._held.append(report)
        if not self.schedule.is_due(report, awaits_answer=awaits_answer):
            return None
        held, self._held = self._held, []
        return fold(held)
