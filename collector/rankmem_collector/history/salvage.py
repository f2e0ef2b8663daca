"""Reads records out of a damaged file, page by page.

SQLite gives up at the first bad page, and reads nothing at all once the header or the schema is hit or the file is cut
short. This needs none of those. The layout is that of https://www.sqlite.org/fileformat2.html, "B-tree Pages".
"""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

from rankmem_collector.history import packing
from rankmem_collector.history.packing import DamageError
from rankmem_collector.history.records import Record

PAGE_BYTES = 4096  # the store sets it
_MAGIC = b"SQLite format 3\0"
_TABLE_LEAF = 0x0D


def claimed_version(path: Path) -> int | None:
    with path.open("rb") as file:
        header = file.read(100)
    return _number(header, 60, 4) if header.startswith(_MAGIC) else None


def readable_records(path: Path) -> Iterator[Record]:
    """Each record whose checksum holds, with its timeline if that one's does too."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start in range(0, len(data), PAGE_BYTES):
            page = data[start : start + PAGE_BYTES]
            if page[0] == _TABLE_LEAF:
                cells = {_number(page, 8 + 2 * index, 2) for index in range(min(_number(page, 3, 2), PAGE_BYTES // 8))}
                for cell in sorted(cells):
                    with contextlib.suppress(IndexError):
                        yield from _record(list(_blobs(_payload(data, page, cell))))


def _record(blobs: list[bytes]) -> Iterator[Record]:
    for index, blob in enumerate(blobs):
        try:
            record = packing.unpack_record(blob)
        except DamageError:
            continue
        with contextlib.suppress(DamageError, IndexError):
            record = packing.with_timeline(record, blobs[index + 1])
        yield record


def _payload(data: mmap.mmap, page: bytes, at: int) -> bytes:
    """A cell's row, as far as its chain of overflow pages can be followed."""
    size, at = _varint(page, at)
    _, at = _varint(page, at)  # the rowid
    most, least = PAGE_BYTES - 35, (PAGE_BYTES - 12) * 32 // 255 - 23
    if size <= most:
        return page[at : at + size]
    local = least + (size - least) % (PAGE_BYTES - 4)
    local = local if local <= most else least
    payload, following, seen = bytearray(page[at : at + local]), _number(page, at + local, 4), {0}
    while len(payload) < size and following not in seen:
        seen.add(following)
        overflow = data[(following - 1) * PAGE_BYTES : following * PAGE_BYTES]
        payload += overflow[4:]
        following = _number(overflow, 0, 4)
    return bytes(payload[:size])


def _blobs(row: bytes) -> Iterator[bytes]:
    header_bytes, at = _varint(row, 0)
    value_at = header_bytes
    while at < min(header_bytes, PAGE_BYTES):
        kind, at = _varint(row, at)
        size = (kind - 12) // 2 if kind >= 12 else (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)[kind]
        if kind >= 12 and kind % 2 == 0:
            yield row[value_at : value_at + size]
        value_at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(at, at + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    return value << 8 | data[at + 8], at + 9


def _number(data: bytes, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "big")
