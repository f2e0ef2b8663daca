"""Reads the figures of one message from PyTorch's allocator, in any of its wordings.

The text comes squeezed: lower case with no spaces, so it matters neither where a line was wrapped nor how.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from rankmem_core.oom.breakdown import Technique
from rankmem_core.oom.context import OomContext, OtherProcess

_SIZE = r"(?<!\d)(?<!\d\.)(\d{1,20}(?:[.,]\d{1,3})?)(bytes|[kmgt]i?b)"
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
# "17179869184.00 GiB" is 2^64: NVML's "not available", and cudaMallocAsync's "no limit".
_NOT_AVAILABLE_BYTES = 1 << 63


def _clause(*wordings: str) -> list[re.Pattern[str]]:
    return [re.compile(wording.replace("SIZE", _SIZE)) for wording in wordings]


_REQUESTED = _clause("triedtoallocateSIZE", "requested(?:size)?:SIZE")
_TOTAL = _clause("totalcapaci?tyofSIZE", "SIZEtotalcapaci?ty", "device(?:limit|total):SIZE")
_FREE = _clause("SIZEisfree", ";SIZEfree", r"free\(accordingto(?:cuda|hip)\):SIZE")
_ALLOCATED = _clause("SIZEisallocatedby", "SIZEalreadyallocated", "currentlyallocated:SIZE")
_RESERVED = _clause("SIZEreserved(?:in|$)")
_CACHED = _clause("SIZEisreservedby", ";SIZEcached")
_CAP = _clause("SIZEallowed", r"memoryfraction\).{0,100}?:SIZE")
_PRIVATE_POOLS = _clause("SIZEallocatedinprivatepools")
_THIS_PROCESS = _clause("thisprocesshasSIZE")
_LISTED_PROCESS = re.compile(rf"process(\d{{1,10}})has{_SIZE}")
_DEVICE = re.compile(r"(?:b|bytes)[.(]?[gxn]pu(\d{1,3})(?:;|has|$)|allocationondevice(\d{1,3})(?:would|$)")


def read_figures(message: str) -> OomContext:
    allocated, cached, reserved = _size(_ALLOCATED, message), _size(_CACHED, message), _size(_RESERVED, message)
    if allocated is not None and cached is not None:
        reserved = allocated + cached
    figures = OomContext(
        requested_bytes=_size(_REQUESTED, message),
        total_bytes=_size(_TOTAL, message),
        free_bytes=_size(_FREE, message),
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        cap_bytes=_size(_CAP, message),
        private_pools_bytes=_size(_PRIVATE_POOLS, message),
        process_bytes=_size(_THIS_PROCESS, message),
        beyond_any_card="allocatemorethan1eb" in message,
        refused_by_cap="preemptivelyrejected" in message,
    )
    listed = [OtherProcess(int(pid), _bytes(number, unit)) for pid, number, unit in _LISTED_PROCESS.findall(message)]
    return replace(figures, others=tuple(listed)) if "thisprocesshas" in message else with_processes(figures, listed)


def with_processes(figures: OomContext, listed: Sequence[OtherProcess]) -> OomContext:
    """Adds a list of the card's processes that does not say which one failed, as in a container.

    It is taken to be the smallest one that could hold the allocator's memory.
    """
    if figures.held_bytes is None:
        return figures
    least = 0.99 * figures.held_bytes
    candidates = [process for process in listed if process.used_bytes is None or process.used_bytes >= least]
    itself = min(candidates, key=lambda process: process.used_bytes or _NOT_AVAILABLE_BYTES, default=None)
    others = tuple(process for process in listed if process is not itself)
    return replace(figures, process_bytes=itself.used_bytes if itself else None, others=others)


def read_device(message: str) -> int | None:
    match = _DEVICE.search(message, 0, 200)
    return int(match[1] or match[2]) if match else None


def unavailable_techniques(message: str) -> frozenset[Technique]:
    """The allocator settings that the torch which worded this message does not have."""
    if "allocationondevice" in message or "bcached)" in message:
        return frozenset({"expandable_segments", "max_split_size"})
    return frozenset({"expandable_segments"} if "alreadyallocated" in message else ())


def _size(clause: list[re.Pattern[str]], message: str) -> int | None:
    for wording in clause:
        if match := wording.search(message):
            return _bytes(match[1], match[2])
    return None


def _bytes(number: str, unit: str) -> int | None:
    # torch prints two decimals, so a comma before three digits groups thousands.
    number = re.sub(r",(?=\d{3})", "", number).replace(",", ".")
    size_bytes = round(float(number) * _UNITS[unit[0]])
    return size_bytes if size_bytes < _NOT_AVAILABLE_BYTES else None
