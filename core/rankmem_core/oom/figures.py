"""What is known about one OOM. Every figure is optional, and unknown is None."""

from dataclasses import dataclass
from typing import Literal

from rankmem_core.wording import GIB, MIB, size

LARGEST_CONTEXT_BYTES = 2 * GIB
SMALLEST_CONTEXT_BYTES = 50 * MIB

Phase = Literal["loading", "forward", "backward", "optimizer", "evaluation", "generation"]
Role = Literal["stray", "sibling", "neighbour"]  # the job's idle context, its other rank, or no part of it
Technique = Literal[
    "expandable_segments",
    "max_split_size",
    "gradient_checkpointing",
    "sharded_optimizer",  # ZeRO 1 or 2
    "sharded_parameters",  # ZeRO 3 or FSDP, which shard the optimizer too
    "cpu_offload",
    "quantized_weights",
]


@dataclass(frozen=True)
class Setup:
    """How the job runs, so that advice leaves out what is already on or cannot help."""

    phase: Phase | None = None
    in_use: frozenset[Technique] = frozenset()
    unavailable: frozenset[Technique] = frozenset()

    def could_add(self, technique: Technique) -> bool:
        return technique not in self.in_use and technique not in self.unavailable


@dataclass(frozen=True)
class OtherProcess:
    pid: int
    used_bytes: int | None

    def describe(self) -> str:
        return f"PID {self.pid}" + (f" ({size(self.used_bytes)})" if self.used_bytes else "")


@dataclass(frozen=True)
class KnownProcess(OtherProcess):
    """One that an agent saw, so that nothing has to be guessed from its size."""

    role: Role
    user: str | None
    command: str | None
    foreign_pid: bool = False

    def describe(self) -> str:
        owner = "a rank of this job" if self.role == "sibling" else self.user
        facts = ", ".join(filter(None, (owner, self.command, size(self.used_bytes) if self.used_bytes else None)))
        return name_process(self.pid, self.foreign_pid) + (f" ({facts})" if facts else "")


@dataclass(frozen=True)
class OomFigures:
    source: str = "allocator"  # or "host", or the library that failed outside the allocator: "NCCL", "cuBLAS", "CUDA"
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    cap_bytes: int | None = None
    private_pools_bytes: int | None = None
    process_bytes: int | None = None  # this process's whole use of the card
    others: tuple[OtherProcess, ...] = ()
    unowned_bytes: int | None = None  # in use, where an agent saw that no process held it
    beyond_any_card: bool = False  # torch gives no size for a request above 1 EB
    refused_by_cap: bool = False  # torch itself blames the cap

    @property
    def held_bytes(self) -> int | None:
        """What the allocator holds; cudaMallocAsync reports only the allocated part."""
        return self.allocated_bytes if self.reserved_bytes is None else self.reserved_bytes

    @property
    def cached_bytes(self) -> int | None:
        return _remainder(self.reserved_bytes, self.allocated_bytes)

    @property
    def non_torch_bytes(self) -> int | None:
        return _remainder(self.process_bytes, self.held_bytes)

    @property
    def outside_bytes(self) -> int | None:
        """Everything in use on the card but this process's allocator."""
        return _remainder(_remainder(self.total_bytes, self.free_bytes), self.held_bytes)

    @property
    def others_bytes(self) -> int | None:
        sizes = [process.used_bytes for process in self.others if process.used_bytes is not None]
        return sum(sizes) if sizes else None

    @property
    def binding_cap_bytes(self) -> int | None:
        """The cap, unless it is the whole card."""
        if self.cap_bytes is not None and self.total_bytes and self.cap_bytes >= 0.995 * self.total_bytes:
            return None
        return self.cap_bytes

    @property
    def needed_bytes(self) -> int | None:
        """How much more room would have let the request through."""
        rooms = (self.free_bytes, _remainder(self.binding_cap_bytes, self.held_bytes))
        return _remainder(self.requested_bytes, min((room for room in rooms if room is not None), default=None)) or None

    @property
    def is_short_of_unowned(self) -> bool:
        """The request was refused for lack of room, and some memory belonged to no process."""
        return bool(self.unowned_bytes and self.needed_bytes)

    @property
    def stray_contexts(self) -> tuple[OtherProcess, ...]:
        """Known as such, or else other processes that look like bare contexts: several, alike, and small."""
        if any(isinstance(other, KnownProcess) for other in self.others):
            return self._in_roles("stray")
        limit = min(LARGEST_CONTEXT_BYTES, (self.process_bytes or self.held_bytes or 0) // 2)
        small = tuple(other for other in self.others if SMALLEST_CONTEXT_BYTES <= (other.used_bytes or 0) <= limit)
        sizes = [other.used_bytes or 0 for other in small]
        return small if len(small) >= 2 and min(sizes) >= 0.7 * max(sizes) else ()

    def bytes_held_by(self, role: Role) -> int:
        return sum(other.used_bytes or 0 for other in self._in_roles(role))

    def name_others(self, most: int = 3, roles: tuple[Role, ...] = ()) -> str:
        others = self._in_roles(*roles) if roles else self.others
        names = [other.describe() for other in sorted(others, key=lambda other: -(other.used_bytes or 0))[:most]]
        return ", ".join(names) + (f" and {len(others) - most} more" if len(others) > most else "")

    def _in_roles(self, *roles: Role) -> tuple[OtherProcess, ...]:
        return tuple(other for other in self.others if isinstance(other, KnownProcess) and other.role in roles)


def name_process(pid: int, foreign_pid: bool) -> str:
    """Inside a container, a PID of the host's may be that of some other process."""
    if not foreign_pid:
        return f"PID {pid}"
    return f"host PID {pid}" if pid else "processes outside this container"


def _remainder(whole: int | None, part: int | None) -> int | None:
    return None if whole is None or part is None else max(whole - part, 0)
