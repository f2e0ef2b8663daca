"""Reads the figures of one message from PyTorch's allocator, in any of its wordings. The text comes squeezed."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rankmem_cli.readers.wordings import FIGURES
from rankmem_core.oom.breakdown import Technique
from rankmem_core.oom.context import OomContext
from rankmem_core.processes import OtherProcess

_SIZE = r"(?<!\d)(?<!\d\.)(\d{1,20}(?:[.,]\d{1,3})?)(bytes|[kmgt]i?b)"
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
# "17179869184.00 GiB" is 2^64: NVML's "not available", and cudaMallocAsync's "no limit".
_NOT_AVAILABLE_BYTES = 1 << 63
_FIGURES = {name: [re.compile(each.replace("SIZE", _SIZE)) for each in forms] for name, forms in FIGURES.items()}
_LISTED_PROCESS = re.compile(rf"process(\d{{1,10}})has{_SIZE}")
_DEVICE = re.compile(r"(?:b|bytes)[.(]?[gxn]pu(\d{1,3})(?:;|has|$)|allocationondevice(\d{1,3})(?:would|$)")


def read_message(message: str) -> OomContext:
    sizes = {name: _size(patterns, message) for name, patterns in _FIGURES.items()}
    allocated, cached = sizes["allocated"], sizes["cached"]
    device = _DEVICE.search(message, 0, 200)
    context = OomContext(
        device=int(device[1] or device[2]) if device else None,
        requested_bytes=sizes["requested"],
        total_bytes=sizes["total"],
        free_bytes=sizes["free"],
        allocated_bytes=allocated,
        reserved_bytes=sizes["reserved"] if allocated is None or cached is None else allocated + cached,
        cap_bytes=sizes["cap"],
        private_pools_bytes=sizes["private_pools"],
        process_bytes=sizes["process"],
        unavailable=_unavailable_techniques(message),
        beyond_any_gpu="allocatemorethan1eb" in message,
        refused_by_cap="preemptivelyrejected" in message,
    )
    listed = [OtherProcess(int(pid), _bytes(number, unit)) for pid, number, unit in _LISTED_PROCESS.findall(message)]
    return replace(context, others=tuple(listed)) if "thisprocesshas" in message else with_processes(context, listed)


def with_processes(context: OomContext, listed: Sequence[OtherProcess]) -> OomContext:
    """Adds a list of the GPU's processes that does not say which one failed, as in a container.

    The failing process is taken to be the smallest one that could hold the allocator's memory.
    """
    if context.held_bytes is None:
        return context
    least = 0.99 * context.held_bytes
    candidates = [process for process in listed if process.used_bytes is None or process.used_bytes >= least]
    itself = min(candidates, key=lambda process: process.used_bytes or _NOT_AVAILABLE_BYTES, default=None)
    others = tuple(process for process in listed if process is not itself)
    return replace(context, process_bytes=itself.used_bytes if itself else None, others=others)


def _unavailable_techniques(message: str) -> frozenset[Technique]:
    """The allocator settings that the torch which worded this message does not have."""
    if "allocationondevice" in message or "bcached)" in message:
        return frozenset({"expandable_segments", "max_split_size"})
    return frozenset({"expandable_segments"} if "alreadyallocated" in message else ())


def _size(patterns: list[re.Pattern[str]], message: str) -> int | None:
    for pattern in patterns:
        if match := pattern.search(message):
            return _bytes(match[1], match[2])
    return None


def _bytes(number: str, unit: str) -> int | None:
    # torch prints two decimals, so a comma before three digits groups thousands.
    number = re.sub(r",(?=\d{3})", "", number).replace(",", ".")
    size_bytes = round(float(number) * _UNITS[unit[0]])
    return size_bytes if size_bytes < _NOT_AVAILABLE_BYTES else None
