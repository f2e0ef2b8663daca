"""What the agent knows of one rank."""

from rankmem_agent.model.allocator import AllocatorState
from rankmem_agent.model.outcomes import Outcomes
from rankmem_proto.v1.collector_pb2 import Exit
from rankmem_proto.v1.observation_pb2 import Peer, RankEvent
from rankmem_proto.v1.rank_pb2 import Identity, Sample


class RankState:
    def __init__(self, identity: Identity, peer: Peer, *, unprobed: bool = False) -> None:
        self.identity = identity
        self.peer = peer
        self.unprobed = unprobed
        self.allocators: dict[int, AllocatorState] = {}
        self.outcomes = Outcomes()
        self.unreported_steps: int | None = None
        self.exit: Exit | None = None
        self._announced_status: int | None = None

    @property
    def job(self) -> tuple[int | None, str]:
        return self.peer.uid if self.peer.HasField("uid") else None, self.identity.job_id

    def apply(self, event: RankEvent, now: float) -> None:
        message = event.message
        if event.HasField("departure"):
            told = event.departure.HasField("exit_status")
            status = event.departure.exit_status if told else self._announced_status
            self.exit = Exit(status=status)
            self.outcomes.exited(status)
        elif message.HasField("identity"):
            self.identity.CopyFrom(message.identity)
            self.identity.process_id = event.process_id
        elif message.HasField("sample"):
            self._add(message.sample, now)
        elif message.HasField("oom"):
            self.outcomes.raised(message.oom)
        elif message.HasField("goodbye"):
            self._announced_status = message.goodbye.exit_status  # an orderly end with no status given is a success
            if self._announced_status:
                self.outcomes.exited(self._announced_status)  # now, since shutting NCCL down can hang

    def _add(self, sample: Sample, now: float) -> None:
        self.unreported_steps = sample.steps
        self.outcomes.stepped(sample.steps)
        for allocator in sample.allocators:
            if allocator.device not in self.allocators:
                self.allocators[allocator.device] = AllocatorState(allocator)
            self.allocators[allocator.device].add(allocator, now)
