"""Turns protocol messages into what analysis takes."""

from typing import Any

from google.protobuf.message import Message

from rankmem_core.forecast.samples import AllocatorSample, CardSample, HostSample, Level, Neighbour
from rankmem_core.oom.figures import KnownProcess, OomFigures, Role
from rankmem_core.oom.log import Outcome
from rankmem_proto.v1 import collector_pb2, machine_pb2, rank_pb2
from rankmem_proto.v1.collector_pb2 import NodeReport, OomEvent, RankCard, RankReport
from rankmem_proto.v1.machine_pb2 import Card, Holder

OUTCOMES: dict[int, Outcome] = {
    collector_pb2.OUTCOME_CAUGHT: "caught",
    collector_pb2.OUTCOME_FATAL: "fatal",
    collector_pb2.OUTCOME_UNKNOWN: "unknown",
}
ABSURD_REQUEST_BYTES = 1 << 60
STILL_BYTES = 8 << 20  # if free memory moved less than this, NVML saw the card as the OOM did


def known(message: Message | None, name: str) -> Any:
    """An optional field, or None."""
    return getattr(message, name) if message is not None and message.HasField(name) else None


def card_sample(seconds: float, rank: RankReport, rank_card: RankCard, card: Card | None) -> CardSample:
    allocator = known(rank_card, "allocator")
    return CardSample(
        seconds=seconds,
        steps=known(rank, "steps"),
        allocator=None if allocator is None else _allocator(allocator),
        total_bytes=known(card, "total_bytes") or known(allocator, "device_total_bytes"),
        capacity_bytes=known(rank_card, "capacity_bytes"),
        free_bytes=known(card, "free_bytes"),
        process_bytes=known(rank_card, "process_bytes"),
        non_torch_bytes=known(rank_card, "non_torch_bytes"),
        stray_bytes=known(rank_card, "stray_bytes"),
        other_bytes=known(rank_card, "other_bytes"),
        sibling_bytes=known(rank_card, "sibling_bytes"),
        unmapped_bytes=rank_card.unmapped_bytes,
        neighbours=_neighbours(rank, card) if card is not None and rank_card.other_bytes else (),
    )


def host_sample(report: NodeReport, rank: RankReport) -> HostSample | None:
    in_cgroup = rank.HasField("cgroup") and rank.cgroup.available_bytes <= report.host.available_bytes
    memory = rank.cgroup if in_cgroup else report.host
    if not memory.limit_bytes:
        return None
    used_bytes = known(rank, "host_bytes")
    return HostSample(report.monotonic_seconds, used_bytes, memory.limit_bytes, memory.available_bytes, in_cgroup)


def oom_figures(event: OomEvent, rank: RankReport) -> OomFigures:
    oom, card = event.oom, event.card
    total_bytes = known(oom, "total_bytes") or (card.total_bytes - card.driver_bytes if card.total_bytes else None)
    allocated_bytes, reserved_bytes, cap_bytes = (
        known(oom, f"{name}_bytes") for name in ("allocated", "reserved", "cap")
    )
    allocated_bytes, reserved_bytes = (
        each and max(0, each - event.rank_card.unmapped_bytes) for each in (allocated_bytes, reserved_bytes)
    )
    allocator = known(event.rank_card, "allocator")
    # A library's error names no card. For what the probe could not read, the agent's look just afterwards stands in.
    if not oom.HasField("device") and (allocator is not None or (oom.source and total_bytes)):
        seen = event.rank_card.allocator
        cap_bytes = known(seen, "cap_bytes")
        if allocated_bytes is None:
            allocated_bytes, reserved_bytes = seen.allocated_bytes, seen.reserved_bytes
    # A rank in another PID namespace is among the holders under a number that is not known.
    others = [each for each in card.holders if each.foreign_pid or each.pid != rank.pid]
    is_told_apart = len(others) < len(card.holders) or event.rank_card.HasField("other_bytes")
    if not is_told_apart and (allocator is not None or oom.HasField("device")):
        others = []
    unused_bytes = 0 if reserved_bytes is None or allocated_bytes is None else max(0, reserved_bytes - allocated_bytes)
    # As in torch's own message, the pools of CUDA graphs count as allocated: nothing else can use them.
    pool_bytes = min(event.rank_card.allocator.graph_pool_bytes, unused_bytes)
    return OomFigures(
        source=oom.source or "allocator",
        requested_bytes=known(oom, "requested_bytes"),
        total_bytes=total_bytes,
        free_bytes=known(oom if oom.HasField("device") else card, "free_bytes"),
        allocated_bytes=allocated_bytes + pool_bytes if pool_bytes else allocated_bytes,
        private_pools_bytes=pool_bytes or None,
        reserved_bytes=reserved_bytes,
        cap_bytes=cap_bytes,
        process_bytes=_process_bytes(event, reserved_bytes),
        others=tuple(process for each in others if (process := _known_process(each, rank)).used_bytes != 0),
        unowned_bytes=known(card, "unowned_bytes"),
        beyond_any_card=oom.requested_bytes >= ABSURD_REQUEST_BYTES,
    )


def _process_bytes(event: OomEvent, reserved_bytes: int | None) -> int | None:
    process_bytes: int | None = known(event.rank_card, "process_bytes")
    stood_still = (
        not event.oom.HasField("free_bytes") or abs(event.card.free_bytes - event.oom.free_bytes) < STILL_BYTES
    )
    if stood_still and process_bytes and process_bytes >= (reserved_bytes or 0) and not event.card.changing:
        return process_bytes
    if reserved_bytes is None or not event.rank_card.HasField("non_torch_bytes"):
        return None
    return reserved_bytes + event.rank_card.non_torch_bytes


def _known_process(holder: Holder, rank: RankReport) -> KnownProcess:
    role: Role = "stray" if holder.role == machine_pb2.ROLE_STRAY else "sibling"
    role = "neighbour" if _is_neighbour(holder, rank) else role
    used_bytes = holder.used_bytes if holder.HasField("used_bytes") else known(holder, "reserved_bytes")
    return KnownProcess(holder.pid, used_bytes, role, holder.user or None, holder.command or None, holder.foreign_pid)


def _is_neighbour(holder: Holder, rank: RankReport) -> bool:
    return holder.job_id != rank.identity.job_id or (holder.HasField("uid") and holder.uid != rank.uid)


def _allocator(allocator: rank_pb2.Allocator) -> AllocatorSample:
    return AllocatorSample(
        allocated_bytes=allocator.allocated_bytes,
        reserved_bytes=allocator.reserved_bytes,
        peak_allocated_bytes=max(allocator.peak_allocated_bytes, allocator.allocated_bytes),
        cap_bytes=known(allocator, "cap_bytes"),
        retries=known(allocator, "retries"),
        ooms=known(allocator, "ooms"),
        turnover_bytes=known(allocator, "allocated_turnover_bytes"),
        allocations=known(allocator, "allocations"),
        frees=known(allocator, "frees"),
        new_peak_bytes=known(allocator, "new_peak_bytes"),
        high_bytes=known(allocator, "high_bytes"),
        low=_level(known(allocator, "low")),
        step_end=_level(known(allocator, "step_end")),
        graph_pool_bytes=allocator.graph_pool_bytes,
        in_same_pass=allocator.in_same_pass,
        after_trial=allocator.after_trial,
    )


def _level(level: rank_pb2.Level | None) -> Level | None:
    if level is None:
        return None
    return Level(level.allocated_bytes, known(level, "stranded_bytes"), known(level, "model_bytes"))


def _neighbours(rank: RankReport, card: Card) -> tuple[Neighbour, ...]:
    return tuple(
        Neighbour(holder.pid, holder.user, holder.command, size_bytes, holder.foreign_pid)
        for holder in card.holders
        if _is_neighbour(holder, rank) and (size_bytes := holder.used_bytes or holder.reserved_bytes)
    )
