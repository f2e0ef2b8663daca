"""Reads torch's allocator, and folds the readings between two samples."""

from __future__ import annotations

import os
import re
from collections import deque
from typing import Any, NamedTuple


class Reading(NamedTuple):
    device: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    stranded_bytes: int | None
    retries: int | None
    ooms: int | None
    allocated_turnover_bytes: int | None
    reserved_turnover_bytes: int | None
    allocations: int | None
    frees: int | None


class Window:
    """One card's latest reading, and the extremes since the last sample."""

    def __init__(self, first: Reading) -> None:
        self.latest = first
        self.peak_bytes = first.peak_bytes  # our own high-water mark, since other code resets torch's
        self.new_peak_bytes: int | None = first.peak_bytes
        self.high_bytes = 0
        self.low: Reading | None = None
        self.step_end: Reading | None = None

    def restart(self) -> None:
        self.new_peak_bytes = self.low = self.step_end = None
        self.high_bytes = 0

    def add(self, reading: Reading, at_step_end: bool) -> None:
        if reading.peak_bytes != self.latest.peak_bytes:
            self.new_peak_bytes = max(self.new_peak_bytes or 0, reading.peak_bytes)
        self.latest = reading
        self.peak_bytes = max(self.peak_bytes, reading.peak_bytes)
        self.high_bytes = max(self.high_bytes, reading.allocated_bytes)
        if self.low is None or reading.allocated_bytes < self.low.allocated_bytes:
            self.low = reading
        if at_step_end and (self.step_end is None or reading.allocated_bytes < self.step_end.allocated_bytes):
            self.step_end = reading


class Allocators:
    """The allocator on each card. Made on the job's thread as CUDA initialises; it makes no CUDA call afterwards."""

    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        self._stats = torch._C._cuda_memoryStats
        # Other backends call the CUDA runtime for their statistics, which from our thread could spoil a graph capture.
        self._native = getattr(torch.cuda, "get_allocator_backend", lambda: "native")() == "native"
        cards = [torch.cuda.get_device_properties(device) for device in range(torch._C._cuda_getDeviceCount())]
        self.uuids = [str(getattr(card, "uuid", "")) for card in cards]
        self.totals_bytes: list[int] = [card.total_memory for card in cards]
        self.fractions: dict[int, float] = dict.fromkeys(range(len(cards)), _configured_fraction())
        self.windows: dict[int, Window] = {}
        self._from_job: deque[tuple[Reading, bool]] = deque(maxlen=256)  # no lock, so the job never waits for us
        if hasattr(torch._C, "_cuda_getMemoryFraction"):  # attached late; only a card in use has a context to ask in
            for device in range(len(cards) if self._native else 0):
                if self.read(device).reserved_bytes:
                    self.fractions[device] = torch._C._cuda_getMemoryFraction(device)

    def cap_bytes(self, device: int) -> int | None:
        fraction = self.fractions[device]
        return int(fraction * self.totals_bytes[device]) if fraction < 1 else None

    def read(self, device: int) -> Reading:
        stats = self._stats(device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        known = device, allocated["current"], reserved["current"], allocated["peak"]
        if not self._native:  # the rest read as zeros there
            return Reading(*known, None, None, None, None, None, None, None)
        return Reading(
            *known,
            stranded_bytes=stats["inactive_split_bytes"]["all"]["current"],
            retries=stats["num_alloc_retries"],
            ooms=stats["num_ooms"],
            allocated_turnover_bytes=allocated["allocated"],
            reserved_turnover_bytes=reserved["allocated"] + reserved["freed"],
            allocations=stats["allocation"]["all"]["allocated"],
            frees=stats["allocation"]["all"]["freed"],
        )

    def read_from_job(self, at_step_end: bool) -> None:
        """On the job's thread, in a hook."""
        if self._native:
            devices = list(self.windows)
        elif not self._cuda.is_current_stream_capturing():
            devices = list(range(len(self.uuids)))
        else:
            return
        self._from_job.extend((self.read(device), at_step_end) for device in devices)

    def fold(self, look_for_new_cards: bool) -> None:
        """On the probe's thread."""
        while self._from_job:
            self._add(*self._from_job.popleft())
        if self._native:
            for device in range(len(self.uuids)) if look_for_new_cards or not self.windows else list(self.windows):
                self._add(self.read(device), at_step_end=False)

    def _add(self, reading: Reading, at_step_end: bool) -> None:
        if reading.device not in self.windows:
            if not (reading.reserved_bytes or reading.peak_bytes or reading.ooms):
                return
            self.windows[reading.device] = Window(reading)
        self.windows[reading.device].add(reading, at_step_end)


def settings_in_environment() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""


def _configured_fraction() -> float:
    found = re.search(r"per_process_memory_fraction\s*:\s*(\d*\.?\d+)", settings_in_environment())
    return float(found.group(1)) if found else 1.0
