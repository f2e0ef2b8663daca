"""In a container NVML may give the host's PIDs. This finds which of them are the ranks, by where and what they hold."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field

from rankmem_agent.model.devices import bare
from rankmem_agent.model.placement import LARGEST_CONTEXT_BYTES, GpuIndex, Held, gpus_of, suggested_gpus
from rankmem_agent.model.rank import RankState
from rankmem_proto.v1.machine_pb2 import Card
from rankmem_proto.v1.observation_pb2 import HostProcess


@dataclass
class _Search:
    """The search for one rank's PID on the host."""

    first_reading: int
    pid: int | None = None
    is_settled: bool = False  # `pid` was chosen while the rank's memory stood still
    evidence: Counter[int] = field(default_factory=Counter)  # how often each PID's bytes moved with `reserved`
    reserved_bytes: int = 0  # at the last reading when the rank's memory stood still
    held_bytes: dict[int, int] = field(default_factory=dict)  # what each PID held at that reading

    def compare(self, reserved_bytes: int, held_bytes: dict[int, int]) -> None:
        if moved_bytes := reserved_bytes - self.reserved_bytes:
            for pid in held_bytes.keys() & self.held_bytes.keys():
                # Moving by another amount says nothing: a library may have allocated meanwhile.
                self.evidence[pid] += {moved_bytes: 1, 0: -1}.get(held_bytes[pid] - self.held_bytes[pid], 0)
        self.evidence = Counter({pid: count for pid, count in self.evidence.items() if pid in held_bytes})
        self.reserved_bytes, self.held_bytes = reserved_bytes, held_bytes


class ForeignPids:
    def __init__(self) -> None:
        self.are_local = False  # NVML has been seen to number the ranks as the agent does
        self.are_foreign = False  # NVML last gave the host's PIDs, and such a driver hides no process
        self._reading = 0
        self._first_listed: dict[int, int] = {}
        self._searches: dict[RankState, _Search] = {}

    def translate(
        self,
        gpus: Sequence[Card],
        ranks: Collection[RankState],
        processes: Mapping[int, HostProcess],
        moving: Set[RankState],
    ) -> None:
        """Gives each holder that is a rank the rank's PID, and marks the rest as foreign. `ranks` all have a PID."""
        index = GpuIndex(gpus)
        self._reading += 1
        self._first_listed = {pid: self._first_listed.get(pid, self._reading) for pid in index.held_by}
        self._searches = {rank: self._searches.get(rank) or _Search(self._reading) for rank in ranks}
        self.are_foreign = bool(index.held_by) and not (self.are_local or self._look_local(index, ranks, processes))
        if not self.are_foreign:
            return
        owners = self._match(index, moving)
        for pid, held in index.held_by.items():
            for holder in held.values():
                holder.pid, holder.foreign_pid = owners[pid].pid if pid in owners else pid, pid not in owners

    def _look_local(self, index: GpuIndex, ranks: Collection[RankState], processes: Mapping[int, HostProcess]) -> bool:
        """One PID can be a coincidence, so all must fit: each is a user of the driver here, and no rank is missing."""
        pids = {rank.pid for rank in ranks}
        if not all(pid in pids or (pid in processes and not processes[pid].without_driver) for pid in index.held_by):
            return False
        witnesses = [rank for rank in ranks if rank.allocators and rank.exit is None]
        if not all(_could_hold(rank, index.held_by.get(rank.pid, {}), index) for rank in witnesses):
            return False
        self.are_local = bool(witnesses)
        return True

    def _match(self, index: GpuIndex, moving: Set[RankState]) -> dict[int, RankState]:
        held_bytes = {pid: sum(each.used_bytes for each in held.values()) for pid, held in index.held_by.items()}
        wishes = {}
        for rank, search in self._searches.items():
            if rank not in moving:
                search.compare(_reserved_bytes(rank), held_bytes)
            if rank.exit is not None or (search.pid is not None and search.pid not in held_bytes):
                wishes[rank] = [search.pid] if search.pid in held_bytes else []  # a dying rank takes no other's place
            else:
                wishes[rank] = self._candidates(rank, search, index, held_bytes)

        def turn(rank: RankState) -> tuple[bool, int, bool, int, int]:
            """The surest rank chooses first, then the smallest, which leaves the larger PIDs to the larger ranks."""
            search = self._searches[rank]
            evidence = max((search.evidence[pid] for pid in wishes[rank]), default=0)
            return not rank.allocators, -max(0, evidence), not search.is_settled, _reserved_bytes(rank), rank.pid

        owners: dict[int, RankState] = {}
        for rank in sorted(wishes, key=turn):
            if rank.allocators:
                _seat(rank, wishes, owners, set())
            elif free := [pid for pid in wishes[rank] if pid not in owners]:
                owners[free[0]] = rank
        chosen = {rank: pid for pid, rank in owners.items()}
        for rank, search in self._searches.items():
            was_settled, search.pid = search.is_settled and search.pid == chosen.get(rank), chosen.get(rank)
            search.is_settled = was_settled or bool(search.pid and rank.allocators and rank not in moving)
        return owners

    def _candidates(self, rank: RankState, search: _Search, index: GpuIndex, held_bytes: dict[int, int]) -> list[int]:
        """The PIDs that the rank could be, the likeliest first."""
        is_older = {pid: self._first_listed[pid] < search.first_reading for pid in held_bytes}
        if not rank.allocators:  # such a rank has bare contexts at most
            return sorted(
                pid
                for pid, held in index.held_by.items()
                if not is_older[pid] and all(each.used_bytes <= LARGEST_CONTEXT_BYTES for each in held.values())
            )
        pids = [pid for pid, held in index.held_by.items() if _could_hold(rank, held, index)]
        fits = {pid: not held_bytes[pid] or _has_room(rank, index.held_by[pid], index) for pid in pids}
        is_kept = {pid: search.is_settled and pid == search.pid for pid in pids}  # also once its pages are unmapped
        if suggested := suggested_gpus(rank, index):
            there = [pid for pid in pids if index.held_by[pid].keys() >= set(suggested.values())]
            pids = there if any(fits[pid] or is_kept[pid] for pid in there) else pids
        return sorted(
            pids,
            key=lambda pid: (
                -search.evidence[pid],
                not is_kept[pid],
                not fits[pid],
                is_older[pid],
                held_bytes[pid],
                pid,
            ),
        )


def _seat(
    rank: RankState, wishes: Mapping[RankState, list[int]], owners: dict[int, RankState], asked: set[int]
) -> bool:
    """Gives a rank its likeliest free PID, or else one whose owner can move to another."""
    free = (pid for pid in wishes[rank] if pid not in owners)
    for pid in itertools.chain(free, wishes[rank]):
        if pid not in asked:
            asked.add(pid)
            if pid not in owners or _seat(owners[pid], wishes, owners, asked):
                owners[pid] = rank
                return True
    return False


def _reserved_bytes(rank: RankState) -> int:
    return sum(allocator.latest.reserved_bytes for allocator in rank.allocators.values())


def _could_hold(rank: RankState, held: Held, index: GpuIndex) -> bool:
    """A GPU that NVML cannot read says nothing either way."""
    found = gpus_of(rank, held, index)
    told = {device: bare(allocator.latest.gpu_uuid) for device, allocator in rank.allocators.items()}
    known = index.by_bare_uuid.keys() | {bare(gpu.parent_uuid) for gpu in index.by_bare_uuid.values()} | {""}
    return bool(found) and all(device in found for device, uuid in told.items() if uuid in known)


def _has_room(rank: RankState, held: Held, index: GpuIndex) -> bool:
    places = gpus_of(rank, held, index).items()
    return all(held[uuid].used_bytes >= rank.allocators[device].latest.reserved_bytes for device, uuid in places)
