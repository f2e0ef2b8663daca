"""What stands out in one sample of a node's cards, such as nvidia-smi gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankmem_core.alerts.skew import stands_out
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.oom.shrinking import BIND_EACH_RANK
from rankmem_core.processes import LARGEST_CONTEXT_BYTES, SMALLEST_CONTEXT_BYTES
from rankmem_core.wording import MIB, count, size

NEAR_FULL_SHARE = 0.90
IDLE_BYTES, IDLE_SHARE = 500 * MIB, 0.01  # below either, a card holds a desktop or a bare context at most
STRAY_SHARE = 0.6  # the most that a stray context holds, beside its process's main use


@dataclass(frozen=True)
class CardUse:
    index: int | None
    name: str | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None


@dataclass(frozen=True)
class ProcessUse:
    gpu: int | None
    pid: int
    name: str | None = None
    used_bytes: int | None = None
    graphics_only: bool = False


@dataclass(frozen=True)
class Finding:
    name: str
    gpu: int | None
    summary: str
    advice: str


def find(cards: Sequence[CardUse], processes: Sequence[ProcessUse]) -> list[Finding]:
    compute = [process for process in processes if not process.graphics_only]
    strays = _strays(compute) or _strays_on_one_card(cards, compute)
    busy = {process.gpu for process in set(compute) - set(strays)}
    working = [card for card in cards if _is_working(card, processes, card.index in busy)]
    return [*_stray_findings(strays), *_imbalances(working), *_near_full(cards)]


def _used(holder: CardUse | ProcessUse) -> int:
    return holder.used_bytes or 0


def _is_context_beside(process: ProcessUse, larger: ProcessUse) -> bool:
    return SMALLEST_CONTEXT_BYTES <= _used(process) <= min(LARGEST_CONTEXT_BYTES, STRAY_SHARE * _used(larger))


def _by_card(processes: Sequence[ProcessUse]) -> dict[int | None, list[ProcessUse]]:
    cards = defaultdict(list)
    for process in processes:
        cards[process.gpu].append(process)
    return cards


def _strays(processes: Sequence[ProcessUse]) -> list[ProcessUse]:
    """Small CUDA contexts of processes that work on another card."""
    largest = {process.pid: process for process in sorted(processes, key=_used)}
    strays = []
    for gpu, here in _by_card(processes).items():
        small = [one for one in here if largest[one.pid].gpu != gpu and _is_context_beside(one, largest[one.pid])]
        # One process alone on several cards may well work on all of them, as under DataParallel.
        if len(small) > 1 or any(largest[process.pid].gpu == gpu for process in here):
            strays += small
    return strays


def _strays_on_one_card(cards: Sequence[CardUse], processes: Sequence[ProcessUse]) -> list[ProcessUse]:
    """Where only one card's rows were pasted: equal small copies of the program that fills it."""
    if len(cards) == 1 or len(_by_card(processes)) != 1:
        return []
    owner = max(processes, key=_used)
    copies = [process for process in processes if process.name == owner.name and _is_context_beside(process, owner)]
    alike = len(copies) >= 2 and min(map(_used, copies)) >= 0.9 * max(map(_used, copies))
    return copies if alike else []


def _stray_findings(strays: Sequence[ProcessUse]) -> Iterator[Finding]:
    for gpu, here in _by_card(strays).items():
        summary = (
            f"{_card_name(gpu)} loses {size(sum(map(_used, here)))} to "
            f"{count(len(here), 'small context')}, as ranks that work on other cards leave behind."
        )
        yield Finding("stray_context", gpu, summary, BIND_EACH_RANK)


def _is_working(card: CardUse, processes: Sequence[ProcessUse], has_compute: bool) -> bool:
    if not card.total_bytes:
        return False
    # In a container the list of processes is partial, so only what it does show can rule a card out.
    idle_bytes = 0 if has_compute else sum(_used(process) for process in processes if process.gpu == card.index)
    return _used(card) - idle_bytes >= max(IDLE_BYTES, IDLE_SHARE * card.total_bytes)


def _imbalances(working: Sequence[CardUse]) -> Iterator[Finding]:
    remaining = sorted(working, key=_used, reverse=True)
    while remaining:
        fullest, *rest = remaining
        capacity = fullest.total_bytes or 0
        # Cards of different sizes seldom serve one job, so they are not compared.
        peers = [card for card in rest if abs((card.total_bytes or 0) - capacity) <= 0.1 * capacity]
        remaining = [card for card in rest if card not in peers]
        if peers and stands_out(_used(fullest), capacity, [_used(peer) for peer in peers], Thresholds()):
            summary = (
                f"{_card_name(fullest.index)} holds {size(_used(fullest))}, "
                f"{size(_used(fullest) - _used(peers[-1]))} more than {_card_name(peers[-1].index)}."
            )
            advice = (
                f"If these cards serve one job, {_card_name(fullest.index)} limits it. Move layers off that card, "
                "or look for what only it does: gathering outputs, loading checkpoints, evaluating."
            )
            yield Finding("imbalance", fullest.index, summary, advice)


def _near_full(cards: Sequence[CardUse]) -> Iterator[Finding]:
    advice = (
        "A full card may be mostly PyTorch's cache, which is harmless. Compare torch.cuda.max_memory_allocated() "
        "with the card's size, or run the job under `rankmem run`, to see the real headroom."
    )
    for card in cards:
        if card.total_bytes and _used(card) >= NEAR_FULL_SHARE * card.total_bytes:
            summary = f"{_card_name(card.index)} is {_used(card) / card.total_bytes:.0%} full."
            yield Finding("near_full", card.index, summary, advice)


def _card_name(index: int | None) -> str:
    return "A card" if index is None else f"GPU {index}"
