"""Reads the counters of torch's native allocator where they lie in memory.

torch's memory_stats() waits for the allocator's lock with the GIL held. That deadlocks if the lock's owner needs the
GIL, and freezes the process if the owner is flushing the cache behind a hung collective. This module takes no lock.

The layout is private to torch, so it is searched for, and trusted only where the counters' invariants hold.
"""

from __future__ import annotations

import ctypes
import os
import struct
from typing import NamedTuple, Sequence

_LIBRARY, _ALLOCATOR = "libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_ALLOCATOR_BYTES = 32 << 10  # its vector of a pointer for each device is 80 bytes in, and 22 KiB in later releases

# A device's allocator begins with its mutex, and then has arrays of counters. Each array is three records (all, small
# pool, large pool) of four int64 (current, peak, ever added, ever freed). Offsets are counted in int64.
_CURRENT, _PEAK, _ADDED, _FREED = range(4)
_RECORD, _ARRAY = 4, 12
_BLOCKS, _SEGMENTS, _ACTIVE, _SPLIT, _ALLOCATED, _RESERVED = range(0, 6 * _ARRAY, _ARRAY)
# Later releases have a table between those six and the rest.
_ACTIVE_BYTES, _SPLIT_BYTES, _REQUESTED, _RETRIES = range(0, 4 * _ARRAY, _ARRAY)
_OOMS = _RETRIES + 1
_TAILS = range(6 * _ARRAY, 7 * _ARRAY)
_MUTEX_BYTES = 48 if os.uname().machine == "aarch64" else 40
_WORDS = struct.Struct(f"{_MUTEX_BYTES}x{_TAILS[-1] + _OOMS + 1}q")
_SMALLEST_SEGMENT_BYTES = 2 << 20
_TRIES = 4  # another thread may be half-way through an update


class Reading(NamedTuple):
    device: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    inactive_split_bytes: int | None = None
    retries: int | None = None
    ooms: int | None = None
    allocated_turnover_bytes: int | None = None
    reserved_turnover_bytes: int | None = None
    allocations: int | None = None
    frees: int | None = None


class Counters:
    """Raises OSError or LookupError if torch's allocators are not found. torch never frees them, so reads are safe."""

    def __init__(self, device_count: int) -> None:
        self._memories = [(ctypes.c_char * _WORDS.size).from_address(each) for each in _find_allocators(device_count)]
        self.tail: int | None = None  # where the later arrays begin; unknown while the counters are all zero

    def read(self, device: int) -> Reading | None:
        """None until the layout is proven, and for a torn reading."""
        for _ in range(_TRIES):
            words = _WORDS.unpack_from(self._memories[device])
            tail = self.tail = self.tail or find_tail(words)
            if tail and _adds_up(words, _ALLOCATED) and _adds_up(words, _RESERVED):
                return Reading(
                    device,
                    words[_ALLOCATED],
                    words[_RESERVED],
                    words[_ALLOCATED + _PEAK],
                    words[tail + _SPLIT_BYTES],
                    words[tail + _RETRIES],
                    words[tail + _OOMS],
                    words[_ALLOCATED + _ADDED],
                    words[_RESERVED + _ADDED] + words[_RESERVED + _FREED],
                    words[_BLOCKS + _ADDED],
                    words[_BLOCKS + _FREED],
                )
        return None

    def is_locked(self) -> bool:
        """Whether any thread is in an allocator just now."""
        return any(any(memory.raw[:4]) for memory in self._memories)

    def is_blank(self, device: int) -> bool:
        """Whether nothing has ever been allocated there."""
        return not any(_WORDS.unpack_from(self._memories[device])[: _TAILS[0]])


def find_tail(words: Sequence[int]) -> int | None:
    """The offset of the later arrays, if exactly one offset satisfies every invariant."""
    fitting = [tail for tail in _TAILS if _is_tail(words, tail)] if _is_head(words) else []
    return fitting[0] if len(fitting) == 1 else None


def _is_head(words: Sequence[int]) -> bool:
    return (
        words[_RESERVED + _PEAK] >= _SMALLEST_SEGMENT_BYTES
        and all(_is_array(words, array) for array in range(0, _TAILS[0], _ARRAY))
        and words[_BLOCKS] <= words[_ACTIVE]
        and words[_BLOCKS + _ADDED] == words[_ACTIVE + _ADDED] < words[_ALLOCATED + _ADDED]
        and words[_BLOCKS] <= words[_ALLOCATED] <= words[_RESERVED]
        and bool(words[_SEGMENTS]) <= bool(words[_RESERVED])
    )


def _is_tail(words: Sequence[int], tail: int) -> bool:
    active, requested = tail + _ACTIVE_BYTES, tail + _REQUESTED
    return (
        all(_is_array(words, array) for array in range(tail, tail + _RETRIES, _ARRAY))
        and all(words[active + added] == words[_ALLOCATED + added] for added in range(_ADDED, _ARRAY, _RECORD))
        and words[active + _PEAK] >= words[_ALLOCATED + _PEAK]
        and words[_ALLOCATED] <= words[active] <= words[_RESERVED] - words[tail + _SPLIT_BYTES]
        and bool(words[active]) == bool(words[_ACTIVE])
        and words[requested] <= words[active]
        and 0 < words[requested + _ADDED] <= words[active + _ADDED]
        and min(words[tail + _RETRIES], words[tail + _OOMS]) >= 0
    )


def _is_array(words: Sequence[int], array: int) -> bool:
    records = range(array, array + _ARRAY, _RECORD)
    return all(_adds_up(words, array + field) for field in (_CURRENT, _ADDED, _FREED)) and all(
        words[record] <= words[record + _PEAK] for record in records
    )


def _adds_up(words: Sequence[int], offset: int) -> bool:
    return words[offset] == words[offset + _RECORD] + words[offset + 2 * _RECORD]


def _find_allocators(device_count: int) -> tuple[int, ...]:
    """Reads through /proc, where a wrong guess is an error and not a crash."""
    try:
        allocator = ctypes.c_void_p.in_dll(ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD), _ALLOCATOR).value or 0
    except ValueError:
        raise LookupError(_ALLOCATOR) from None
    with open("/proc/self/mem", "rb", buffering=0) as memory:

        def readable(address: int, size_bytes: int) -> bytes:
            try:
                return os.pread(memory.fileno(), size_bytes, address)
            except (OSError, OverflowError):
                return b""

        words = memoryview(readable(allocator, _ALLOCATOR_BYTES)).cast("Q")
        for begin, end, capacity in zip(words, words[1:], words[2:]):
            if end - begin == 8 * device_count and capacity >= end:
                pointers = tuple(memoryview(readable(begin, end - begin)).cast("Q"))
                whole = {each for each in pointers if len(readable(each, _WORDS.size)) == _WORDS.size}
                if len(whole) == device_count:
                    return pointers
    raise LookupError("device_allocator")
