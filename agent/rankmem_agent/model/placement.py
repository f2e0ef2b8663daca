"""Which cards a rank is on, and on which of them it computes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankmem_agent.model.allocator import AllocatorState
from rankmem_agent.model.devices import bare, could_be, suggested_card
from rankmem_agent.model.rank import RankState
from rankmem_proto.v1.machine_pb2 import Card, Holder
from rankmem_proto.v1.rank_pb2 import Oom

LARGEST_CONTEXT_BYTES = 1 << 30  # with no allocator to ask, more than this on a card is work

Held = Mapping[str, Holder]  # one process's entries in NVML's lists, by the card's bare UUID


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
        self.foreign: list[Holder] = []  # whose PIDs mean nothing here
        for card in cards:
            uuid = bare(card.uuid)
            self.by_bare_uuid[uuid] = card
            for holder in card.holders:
                if holder.foreign_pid:
                    self.foreign.append(holder)
                else:
                    self.held_by.setdefault(holder.pid, {})[uuid] = holder


def place(rank: RankState, cards: CardIndex, now: float) -> list[Placement]:
    held, unclaimed = cards.held_by.get(rank.pid, {}), dict(cards.by_bare_uuid)
    found, placements = cards_of(rank, held, cards), []
    for allocator in _largest_first(rank):
        uuid = found.get(allocator.latest.device) or _unlisted_card(allocator, rank, cards)
        if uuid in unclaimed:
            card, allocator.gpu_uuid = unclaimed.pop(uuid), uuid
            placements.append(Placement(card.uuid, card, held.get(uuid), allocator))
        else:
            told = bare(allocator.latest.gpu_uuid)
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


def cards_of(rank: RankState, held: Held, cards: CardIndex) -> dict[int, str]:
    """The bare UUID of each of the rank's devices, among the cards where a process is listed.

    Where torch's word and the environment leave a choice, the largest allocator goes where the process holds most.
    """
    suggested = suggested_cards(rank, cards)
    if suggested and all(
        uuid in held and (not held[uuid].used_bytes or held[uuid].used_bytes >= _mapped_bytes(rank.allocators[device]))
        for device, uuid in suggested.items()
    ):
        return suggested
    found: dict[int, str] = {}
    for allocator in _largest_first(rank):
        left = [uuid for uuid in held if uuid not in found.values()]
        if left := [uuid for uuid in left if could_be(allocator.latest, cards.by_bare_uuid[uuid])]:
            found[allocator.latest.device] = max(left, key=lambda uuid: held[uuid].used_bytes)
    return found


def suggested_cards(rank: RankState, cards: CardIndex) -> dict[int, str]:
    """By the environment, where torch names no card. Empty unless it gives each device a card of its own."""
    found = {
        device: uuid
        for device, allocator in rank.allocators.items()
        if bare(allocator.latest.gpu_uuid) not in cards.by_bare_uuid
        if (uuid := suggested_card(allocator.latest, rank.identity.visible_devices, cards.by_bare_uuid))
    }
    return found if len(set(found.values())) == len(rank.allocators) else {}


def scene_of(oom: Oom, placements: Sequence[Placement], cards: Sequence[Card]) -> Placement | None:
    """The card of an OOM. A library's error names none, so the fullest of the candidates is taken."""
    if oom.HasField("device"):
        return next(
            (each for each in placements if each.allocator and each.allocator.latest.device == oom.device), None
        )
    possible = set(map(bare, oom.gpu_uuids))
    scenes = {card.uuid: Placement(card.uuid, card, None, None) for card in cards if bare(card.uuid) in possible}
    if len(scenes) > 1:  # with several to choose from, one that has room for a context is no suspect
        scenes = {uuid: scene for uuid, scene in scenes.items() if _free_bytes(scene) < LARGEST_CONTEXT_BYTES}
    scenes |= {each.gpu_uuid: each for each in placements if bare(each.gpu_uuid) in possible}
    return min(scenes.values(), key=_free_bytes, default=None)


def _free_bytes(placement: Placement) -> float:
    card = placement.card
    return card.free_bytes if card is not None and card.HasField("free_bytes") else math.inf


def _mapped_bytes(allocator: AllocatorState) -> int:
    return allocator.latest.reserved_bytes - allocator.unmapped_bytes


def _largest_first(rank: RankState) -> list[AllocatorState]:
    return sorted(rank.allocators.values(), key=lambda state: -state.latest.reserved_bytes)


def _unlisted_card(allocator: AllocatorState, rank: RankState, cards: CardIndex) -> str:
    """For a rank that NVML does not list, or no longer. A card with nothing in use is not the one."""
    if (told := bare(allocator.latest.gpu_uuid)) in cards.by_bare_uuid:
        return told
    if allocator.gpu_uuid:
        return allocator.gpu_uuid
    uuid = suggested_card(allocator.latest, rank.identity.visible_devices, cards.by_bare_uuid)
    return uuid if uuid and (cards.by_bare_uuid[uuid].used_bytes or rank.exit is not None) else ""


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
