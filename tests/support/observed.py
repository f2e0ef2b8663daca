"""A node on paper: processes that hold memory, and the observations that an agent would make of them."""

from dataclasses import dataclass, field

from rankmem_agent.model.node import NodeModel
from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.machine_pb2 import Card, Cards, Holder
from rankmem_proto.v1.observation_pb2 import HostProcess, Observation, Peer, RankEvent
from rankmem_proto.v1.rank_pb2 import Allocator, Identity, RankMessage, Sample

MIB, GIB = 1 << 20, 1 << 30
TOTAL, DRIVER, CONTEXT = 80 * GIB, 600 * MIB, 400 * MIB


@dataclass
class Process:
    """With no `visible` GPUs it is no rank. Its dicts are by the GPU's index."""

    pid: int
    visible: list[int] | None = None
    reserved: dict[int, int] = field(default_factory=dict)
    outside_torch: dict[int, int] = field(default_factory=dict)  # less what has been unmapped
    turnover: int = 0

    def reserve(self, gpu, size_bytes):
        self.outside_torch.setdefault(gpu, CONTEXT)
        self.reserved[gpu] = self.reserved.get(gpu, 0) + size_bytes
        self.turnover += abs(size_bytes)

    def holds(self, gpu):
        return self.reserved.get(gpu, 0) + self.outside_torch.get(gpu, 0)


class PaperNode:
    """`lists` turns a process and its bytes into NVML's entry for it, or None."""

    def __init__(self, lists=lambda pid, size_bytes: (pid, size_bytes), *, in_container=False, uuids=True, numa=False):
        self.processes, self.bystanders, self.unowned = [], [], {}
        self._lists, self._in_container, self._uuids, self._numa = lists, in_container, uuids, numa
        self._model, self._seconds, self._joined = NodeModel("node"), 0, set()

    def start(self, pid, visible=None):
        self.processes.append(Process(pid, visible))
        return self.processes[-1]

    def report(self, *, during=lambda: None, also=(), polls_again=True):
        """One cycle. `during` is called on either side of NVML's reading, and `also` has other events before it."""
        ranks = [each for each in self.processes if each.visible is not None]
        before = [self._hello(rank) for rank in ranks if rank.pid not in self._joined]
        before += [*map(self._sample, ranks), *also]
        during()
        gpus = Cards(state=machine_pb2.NVML_STATE_OK, cards=map(self._gpu, range(4)))
        during()
        self._seconds += 1
        here = [HostProcess(pid=each.pid, uid=1000) for each in self.processes]
        return self._model.report(
            Observation(
                monotonic_seconds=self._seconds,
                before_cards=before,
                cards=gpus,
                after_cards=map(self._sample, ranks if polls_again else ()),
                processes=[*here, *self.bystanders],
                in_pid_namespace=self._in_container,
            )
        )

    def _hello(self, rank):
        self._joined.add(rank.pid)
        identity = Identity(process_id="p", job_id="job", visible_devices=",".join(map(str, rank.visible)))
        return RankEvent(
            process_id=str(rank.pid), peer=Peer(pid=rank.pid, uid=1000), message=RankMessage(identity=identity)
        )

    def _sample(self, rank):
        allocators = [
            Allocator(
                device=rank.visible.index(gpu),
                gpu_uuid=str(gpu) if self._uuids else "",
                device_total_bytes=TOTAL - DRIVER,
                reserved_turnover_bytes=rank.turnover,
                **dict.fromkeys(("allocated_bytes", "reserved_bytes", "high_bytes", "peak_allocated_bytes"), size),
            )
            for gpu, size in rank.reserved.items()
        ]
        return RankEvent(process_id=str(rank.pid), message=RankMessage(sample=Sample(allocators=allocators)))

    def _gpu(self, gpu):
        used = sum(each.holds(gpu) for each in self.processes) + self.unowned.get(gpu, 0)
        entries = (self._lists(each.pid, each.holds(gpu)) for each in self.processes if gpu in each.outside_torch)
        return Card(
            uuid=f"GPU-{gpu}",
            index=gpu,
            total_bytes=TOTAL,
            driver_bytes=DRIVER,
            used_bytes=used,
            free_bytes=TOTAL - DRIVER - used,
            numa_node=self._numa,
            holders=[Holder(pid=pid, used_bytes=size_bytes) for pid, size_bytes in filter(None, entries)],
        )
