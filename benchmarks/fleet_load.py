"""Made-up nodes whose reports change as real ones do, with a few leaks hidden among them."""

import random
import time
import uuid

from benchmarks.machine import MIB
from rankmem_proto.v1 import collector_pb2, machine_pb2
from rankmem_proto.v1.collector_pb2 import NodeReport
from rankmem_proto.v1.rank_pb2 import Census, Parts, Settings

GIB = 1 << 30
RANKS_PER_NODE = 8
GPU_BYTES, DRIVER_BYTES, CONTEXT_BYTES = 80 * GIB, 620 * MIB, 900 * MIB
CAPACITY_BYTES = GPU_BYTES - DRIVER_BYTES - CONTEXT_BYTES
STEPS_PER_SECOND = 3
CENSUS_REPORTS = 60  # an agent repeats each rank's census once a minute


class Node:
    """Eight ranks with random batch lengths. In a fifth of the nodes the floor jitters too, as under MoE routing."""

    def __init__(self, number: int, job_id: str, first_rank: int, world_size: int, name: str = "") -> None:
        self.leak_bytes: dict[int, int] = {}  # each step, by the rank's place on the node
        self._random = random.Random(number)
        self._jitter_bytes = 700 * MIB if number % 5 == 0 else 0
        self._leaked_bytes = [0] * RANKS_PER_NODE
        self._steps = 0
        self._has_oom = False
        self.report = report = NodeReport(node=name or f"node-{number}", agent_id=f"agent-{number}")
        report.cards.state = machine_pb2.NVML_STATE_OK
        report.host.limit_bytes = 2048 * GIB
        for place in range(RANKS_PER_NODE):
            self._add_rank(place, job_id, first_rank + place, world_size)

    def advance(self, seconds: float, elapsed_seconds: int = 1) -> NodeReport:
        report, steps = self.report, STEPS_PER_SECOND * elapsed_seconds
        self._steps += steps
        report.sequence += 1
        report.monotonic_seconds, report.at = seconds, time.time()
        report.host.available_bytes = 1500 * GIB + self._random.randrange(GIB)
        for place, (rank, gpu) in enumerate(zip(report.ranks, report.cards.cards, strict=True)):
            self._leaked_bytes[place] += self.leak_bytes.get(place, 0) * steps
            floor = 30 * GIB + self._leaked_bytes[place] + int(self._jitter_bytes * self._random.random())
            peak = min(CAPACITY_BYTES, floor + int(20 * GIB * (0.7 + 0.3 * self._random.random())))
            allocator = rank.cards[0].allocator
            if peak > allocator.peak_allocated_bytes:
                allocator.new_peak_bytes = allocator.peak_allocated_bytes = peak
                allocator.reserved_bytes = reserved = min(CAPACITY_BYTES, peak + 2 * GIB)
                gpu.used_bytes = gpu.holders[0].used_bytes = rank.cards[0].process_bytes = reserved + CONTEXT_BYTES
                gpu.free_bytes = CAPACITY_BYTES - reserved
            else:
                allocator.ClearField("new_peak_bytes")
            rank.steps = self._steps
            rank.cgroup.available_bytes = report.host.available_bytes - 48 * GIB
            rank.ClearField("census")
            if report.sequence % CENSUS_REPORTS == 2:
                rank.census.CopyFrom(_census(place))
            rank.host_bytes = 40 * GIB + self._random.randrange(50 * MIB)
            allocator.allocated_bytes = allocator.high_bytes = floor + int((peak - floor) * self._random.random())
            allocator.step_end.allocated_bytes, allocator.low.allocated_bytes = floor, floor - 4 * GIB
            allocator.allocated_turnover_bytes += 200 * GIB * steps
            allocator.allocations += 9000 * steps
            allocator.frees = allocator.allocations - 1200
        made = NodeReport()
        made.CopyFrom(report)
        for rank in report.ranks if self._has_oom else ():
            del rank.ooms[:]
        self._has_oom = False
        return made

    def kill(self, place: int) -> None:
        """The next report has a fatal OOM."""
        rank, self._has_oom = self.report.ranks[place], True
        event = rank.ooms.add(outcome=collector_pb2.OUTCOME_FATAL, rank_card=rank.cards[0])
        event.card.CopyFrom(self.report.cards.cards[place])
        oom = event.oom
        oom.id, oom.at, oom.steps, oom.escaped, oom.device = uuid.uuid4().hex, time.time(), self._steps, True, place
        oom.requested_bytes, oom.total_bytes, oom.free_bytes = 40 * GIB, GPU_BYTES - DRIVER_BYTES, 20 * GIB
        oom.allocated_bytes, oom.reserved_bytes = 50 * GIB, 52 * GIB

    def end(self) -> None:
        for rank in self.report.ranks:
            rank.exit.status = 0

    def _add_rank(self, place: int, job_id: str, number: int, world_size: int) -> None:
        gpu_uuid = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self.report.node}/{place}')}"
        process_id, pid = f"1000-{4000 + place}-{self._random.getrandbits(64):016x}", 4000 + place
        gpu = self.report.cards.cards.add(uuid=gpu_uuid, index=place, name="NVIDIA H100 80GB HBM3")
        gpu.total_bytes, gpu.driver_bytes = GPU_BYTES, DRIVER_BYTES
        holder = gpu.holders.add(pid=pid, role=machine_pb2.ROLE_RANK, process_id=process_id, job_id=job_id, uid=1000)
        holder.user, holder.command = "example-user", "python train.py"
        rank = self.report.ranks.add(uid=1000, user="example-user", pid=pid)
        rank.cgroup.limit_bytes = 2000 * GIB
        identity = rank.identity
        identity.process_id, identity.job_id, identity.rank, identity.world_size = (
            process_id,
            job_id,
            number,
            world_size,
        )
        identity.launcher, identity.program, identity.account = "torchrun", "train.py", "example-account"
        identity.coordinates.add(axis="tp", index=place, size=RANKS_PER_NODE)
        identity.coordinates.add(axis="dp", index=number // RANKS_PER_NODE, size=world_size // RANKS_PER_NODE)
        rank_card = rank.cards.add(gpu_uuid=gpu_uuid, gpu_index=place, capacity_bytes=CAPACITY_BYTES)
        rank_card.non_torch_bytes = CONTEXT_BYTES
        rank_card.stray_bytes = rank_card.other_bytes = rank_card.sibling_bytes = 0
        allocator = rank_card.allocator
        allocator.device, allocator.gpu_uuid, allocator.device_total_bytes = (
            place,
            gpu_uuid[4:],
            GPU_BYTES - DRIVER_BYTES,
        )
        allocator.retries = allocator.ooms = 0
        allocator.step_end.stranded_bytes = allocator.low.stranded_bytes = 300 * MIB


def _census(device: int) -> Census:
    parts = Parts(device=device, weights_bytes=6 * GIB, gradients_bytes=6 * GIB, optimizer_bytes=12 * GIB)
    settings = Settings(fsdp=2, weights_dtype="bfloat16", optimizer="AdamW")
    return Census(steps=2, parts=[parts], parameters=3 * GIB, trainable_parameters=3 * GIB, settings=settings)


def make_nodes(count: int, *, one_job: bool) -> list[Node]:
    world_size = RANKS_PER_NODE * (count if one_job else 1)
    return [
        Node(number, "job-0" if one_job else f"job-{number}", number * RANKS_PER_NODE * one_job, world_size)
        for number in range(count)
    ]
