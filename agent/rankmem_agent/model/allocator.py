"""One rank's allocator on one card, and how it lines up with NVML."""

from dataclasses import dataclass

from rankmem_proto.v1.machine_pb2 import Card, Holder
from rankmem_proto.v1.rank_pb2 import Allocator

WORKING_BYTES = 32 << 20  # more than a barrier's tensor or a library's workspace
WORKING_SECONDS = 60.0


@dataclass(frozen=True)
class _Unconfirmed:
    reserved: tuple[int, int]
    process_bytes: int | None
    free_bytes: int | None


class AllocatorState:
    def __init__(self, first: Allocator) -> None:
        self.latest = first
        self.unreported: Allocator | None = None
        self.non_torch_bytes: int | None = None
        self.capacity_bytes: int | None = None
        self.worked_at: float | None = None
        self._unconfirmed: _Unconfirmed | None = None

    def add(self, sample: Allocator, now: float) -> None:
        turnover_bytes = sample.allocated_turnover_bytes - self.latest.allocated_turnover_bytes
        if max(sample.allocated_bytes, sample.high_bytes, turnover_bytes) >= WORKING_BYTES:
            self.worked_at = now
        self._confirm(sample)
        self.latest = sample
        self.unreported = _merged(self.unreported, sample)

    def works(self, now: float) -> bool:
        return self.worked_at is not None and now - self.worked_at < WORKING_SECONDS

    def saw_card(self, card: Card, holder: Holder | None) -> None:
        """NVML was just read. Its figures go with `reserved` only if the next sample shows that it stood still."""
        process_bytes = holder.used_bytes if holder is not None and holder.HasField("used_bytes") else None
        free_bytes = card.free_bytes if card.HasField("free_bytes") else None
        self._unconfirmed = _Unconfirmed(_reserved(self.latest), process_bytes, free_bytes)
        # The process's total and the card's free memory trade off exactly, so a neighbour shows even meanwhile.
        if process_bytes and free_bytes is not None and self.non_torch_bytes is not None and not card.changing:
            self.capacity_bytes = max(0, process_bytes + free_bytes - self.non_torch_bytes)

    def _confirm(self, sample: Allocator) -> None:
        seen, self._unconfirmed = self._unconfirmed, None
        if seen is None or seen.reserved != _reserved(sample):
            return
        if seen.process_bytes is not None and seen.process_bytes >= sample.reserved_bytes:
            self.non_torch_bytes = seen.process_bytes - sample.reserved_bytes
        if seen.free_bytes is not None:
            self.capacity_bytes = sample.reserved_bytes + seen.free_bytes


def _reserved(sample: Allocator) -> tuple[int, int]:
    return sample.reserved_bytes, sample.reserved_turnover_bytes  # the second shows a fall and rise in between


def _merged(earlier: Allocator | None, later: Allocator) -> Allocator:
    if earlier is None:
        return later
    merged = Allocator()
    merged.CopyFrom(later)
    merged.after_trial |= earlier.after_trial
    merged.in_same_pass |= earlier.in_same_pass
    if earlier.HasField("new_peak_bytes"):
        merged.new_peak_bytes = max(earlier.new_peak_bytes, later.new_peak_bytes)
    if earlier.HasField("high_bytes"):
        merged.high_bytes = max(earlier.high_bytes, later.high_bytes)
    for name in ("low", "step_end"):
        old, new = getattr(earlier, name), getattr(merged, name)
        if earlier.HasField(name) and (not later.HasField(name) or old.allocated_bytes < new.allocated_bytes):
            new.CopyFrom(old)
    return merged
