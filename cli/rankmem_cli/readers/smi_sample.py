"""One sample of a node's cards, as any of nvidia-smi's formats gives it."""

import re
from dataclasses import dataclass, field, replace

from rankmem_core.alerts.findings import CardUse, ProcessUse
from rankmem_core.wording import GIB, KIB, MIB

MOST_CARDS = 64

# nvidia-smi prints whole numbers, so a mark before three digits is a spreadsheet's grouping. Its "MB" is MiB.
_SIZE = re.compile(
    r"(?:(\d{1,3}(?:[,. '’]\d{3}){1,4})|(\d{1,15}))(?:[.,](\d{1,9}))?(E[+-]?\d\d?)? ?(?:([KMG]?)i?B)?", re.IGNORECASE
)
_UNITS = {"": 1, "K": KIB, "M": MIB, "G": GIB}


@dataclass
class SmiSample:
    cards: list[CardUse] = field(default_factory=list)
    processes: list[ProcessUse] = field(default_factory=list)
    # CSV names a process's card by UUID or bus id, and perhaps only another file says which index that is.
    card_indices: dict[str, int] = field(default_factory=dict)
    process_cards: list[str] = field(default_factory=list)

    @property
    def used_bytes(self) -> int:
        return sum(card.used_bytes or 0 for card in self.cards) or sum(one.used_bytes or 0 for one in self.processes)


def read_size(text: str, unit: str = "M") -> int | None:
    """None for N/A, ERR!, Insufficient Permissions and the like."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return None
    grouped, whole, decimals, exponent, own_unit = match.groups()
    number = float(f"{whole or re.sub('[^0-9]', '', grouped) or 0}.{decimals or 0}{exponent or ''}")
    size_bytes = round(number * _UNITS.get((unit if own_unit is None else own_unit).upper(), MIB))
    return size_bytes if size_bytes < 1 << 50 else None


def fullest(samples: list[SmiSample]) -> SmiSample:
    """The sample that shows the most in use, with processes from another when it lists none itself."""
    latest_first = samples[::-1]
    best = max(latest_first, key=lambda sample: (bool(sample.cards), sample.used_bytes), default=SmiSample())
    listing = best
    if not best.processes:
        lists = [sample for sample in latest_first if not sample.cards]
        listing = max(lists, key=lambda sample: sample.used_bytes, default=best)
    return SmiSample(best.cards, _placed(listing, best))


def _placed(listing: SmiSample, cards: SmiSample) -> list[ProcessUse]:
    if not listing.process_cards:
        return listing.processes
    only_card = cards.cards[0].index if len(cards.cards) == 1 and len(set(listing.process_cards)) == 1 else None
    return [
        replace(process, gpu=cards.card_indices.get(card, only_card)) if process.gpu is None else process
        for process, card in zip(listing.processes, listing.process_cards, strict=True)
    ]
