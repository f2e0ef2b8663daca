"""Which cards a rank is on, and on which of them it computes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankmem_agent.model.allocator import AllocatorState
from rankmem_agent.model.rank import RankState
from rankmem_proto.v1.machine_pb2 import Card, Holder
from rankmem_proto.v1.rank_pb2 import Oom

LARGEST_CONTEXT_BYTES = 1 << 30  # with no allocator to ask, more than this on a card is work


@dataclass
class Placement:
    gpu_uuid: str
    card: Card | None
    holder: Holder | None
    allocator: AllocatorState | None
    stray: bool = False


class CardIndex:
    """One reading of the cards, arranged once so that placing each rank does not walk them all again."""

    def __init__(self, cards: Iterable[Card]) -> None:
        self.by_bare_uuid: dict[str, Card] = {}
        self.held_by: dict[int, dict[str, Holder]] = {}  # by PID, and then by the card's bare UUID
        for card in cards:
            uuid = _bare(card.uuid)
            self.by_bare_uuid[uuid] = card
            for holder in card.holders:
                self.held_by.setdefault(holder.pid, {})[uuid] = holder


def place(rank: RankState, cards: CardIndex, now: float) -> list[Placement]:
    held, unclaimed = cards.held_by.get(rank.pid, {}), dict(cards.by_bare_uuid)
    placements = []
    for allocator in sorted(rank.allocators.values(), key=lambda state: -state.latest.reserved_bytes):
        told = _bare(allocator.latest.gpu_uuid)
        if (uuid := told if told in unclaimed else _largest_held(unclaimed, held, told)) is not None:
            card = unclaimed.pop(uuid)
            placements.append(Placement(card.uuid, card, held.get(uuid), allocator))
        else:
            name = f"GPU-{told}" if told else f"device-{allocator.latest.device}"
            placements.append(Placement(name, None, None, allocator))
    for uuid, holder in held.items():
        if uuid in unclaimed:
            placements.append(Placement(unclaimed[uuid].uuid, unclaimed[uuid], holder, None))
    if len(placements) > 1:
        main = max([each for each in placements if each.allocator] or placements, key=_weight)
        for placement in placements:
            placement.stray = placement is not main and not _works(placement, bool(rank.allocators), now)
    return placements


def scene_of(oom: Oom, placements: Sequence[Placement], cards: Sequence[Card]) -> Placement | None:
    """The card of an OOM. A library's error names none, so of those that it could be, it is the fullest."""
    if oom.HasField("device"):
        return next(
            (each for each in placements if each.allocator and each.allocator.latest.device == oom.device), None
        )
    possible = set(map(_bare, oom.gpu_uuids))
    scenes = {card.uuid: Placement(card.uuid, card, None, None) for card in cards if _bare(card.uuid) in possible}
    if len(scenes) > 1:  # with several to choose from, one that has room for a context is no suspect
        scenes = {uuid: scene for uuid, scene in scenes.items() if _free_bytes(scene) < LARGEST_CONTEXT_BYTES}
    scenes |= {each.gpu_uuid: each for each in placements if _bare(each.gpu_uuid) in possible}
    return min(scenes.values(), key=_free_bytes, default=None)


def _free_bytes(placement: Placement) -> float:
    card = placement.card
    return card.free_bytes if card is not None and card.HasField("free_bytes") else math.inf


def _bare(uuid: str) -> str:
    return uuid.removeprefix("GPU-").removeprefix("MIG-")  # torch leaves the prefix off


def _largest_held(unclaimed: dict[str, Card], held: dict[str, Holder], parent_uuid: str) -> str | None:
    """Before 2.5 torch gives no UUID, and under MIG it may give that of the instance's parent.

    The largest allocator then goes with the card or instance where the process holds most.
    """
    candidates = [
        uuid for uuid in held if uuid in unclaimed and parent_uuid in ("", _bare(unclaimed[uuid].parent_uuid))
    ]
    return max(candidates, key=lambda uuid: held[uuid].used_bytes, default=None)


def _weight(placement: Placement) -> tuple[float, int]:
    """The main card is the one last worked on. What is allocated right now says little: all is freed at the end."""
    allocator = placement.allocator
    if allocator is None:
        return -math.inf, placement.holder.used_bytes if placement.holder else 0
    return -math.inf if allocator.worked_at is None else allocator.worked_at, allocator.latest.peak_allocated_bytes


def _works(placement: Placement, has_allocators: bool, now: float) -> bool:
    if placement.allocator is not None:
        return placement.allocator.works(now)
    return not has_allocators and placement.holder is not None and placement.holder.used_bytes > LARGEST_CONTEXT_BYTES
