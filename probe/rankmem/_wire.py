"""The protobuf encoding of rankmem/v1/rank.proto, for a process that must not load protobuf."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, NamedTuple, Sequence

from rankmem import _recovery
from rankmem._risk import Risk

if TYPE_CHECKING:
    from rankmem._allocator import Allocators
    from rankmem._breakdown import Breakdown, DeviceBreakdown
    from rankmem._counters import Reading
    from rankmem._identity import Place
    from rankmem._settings import Settings
    from rankmem._stacks import Call

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_TEXT_LIMIT = 200  # characters
_RECOVERIES = {_recovery.HANDLED: 1, _recovery.WENT_ON: 2, _recovery.PASSED_ON: 3}


class Oom(NamedTuple):
    id: str
    at: float
    steps: int
    requested_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    cap_bytes: int | None = None
    reading: Reading | None = None
    device: int | None = None
    state: str = _recovery.PENDING
    unlisted: int = 0
    only_if_full: bool = False
    source: str = ""
    gpu_uuids: tuple[str, ...] = ()
    phase: str = ""
    line: Call | None = None
    breakdown: Breakdown | None = None
    largest_free_bytes: int | None = None
    snapshot: str = ""


class Notice(NamedTuple):
    id: str
    risk: Risk | None  # None: it has passed
    to_print: bool


class AgentMessage(NamedTuple):
    poll: bool
    ack_id: int | None
    refused: bool
    notice: Notice | None


def identity(
    process_id: str,
    place: Place,
    coordinates: dict[str, tuple[int, int]],
    *,
    run_id: str,
    program: str,
    account: str,
    namespace: str,
    cards_hidden: bool,
    visible_devices: str = "",
) -> bytes:
    return _nested(
        1,
        _text(1, process_id),
        _text(2, place.job_id),
        _text(3, run_id),
        _uint(4, place.rank),
        _uint(5, place.world_size),
        _text(6, place.launcher),
        _text(7, program),
        _text(8, account),
        _text(9, namespace),
        _uint(10, cards_hidden),
        *(
            _nested(11, _text(1, axis), _uint(2, at), _uint(3, size))
            for axis, (at, size) in sorted(coordinates.items())
        ),
        _text(12, visible_devices),
    )


def sample(
    steps: int,
    allocators: Allocators | None,
    written_bytes: int | None = None,
    graph_replays: int | None = None,
    faults: Sequence[tuple[str, str, int, str]] = (),
) -> bytes:
    cards = [_allocator(allocators, device) for device in allocators.windows] if allocators else []
    listed = (_nested(5, *_in_order(fault)) for fault in faults)
    return _nested(2, _uint(1, steps), *cards, _uint(3, written_bytes), _uint(4, graph_replays), *listed)


def _allocator(allocators: Allocators, device: int) -> bytes:
    window = allocators.windows[device]
    latest = window.latest
    return _nested(
        2,
        _uint(1, device),
        _text(2, allocators.uuids[device]),
        _uint(3, allocators.totals_bytes[device]),
        _uint(4, allocators.cap_bytes(device)),
        _uint(5, latest.allocated_bytes),
        _uint(6, latest.reserved_bytes),
        _uint(7, window.peak_bytes),
        _uint(8, latest.retries),
        _uint(9, latest.ooms),
        _uint(10, latest.allocated_turnover_bytes),
        _uint(11, latest.reserved_turnover_bytes),
        _uint(12, window.new_peak_bytes),
        _uint(13, window.high_bytes if window.low else None),
        _level(14, window.low, window.weights_bytes),
        _level(15, window.step_end, window.step_model_bytes),
        _uint(16, latest.allocations),
        _uint(17, latest.frees),
        _uint(18, window.graph_pool_bytes),
        _uint(19, window.in_same_pass or None),
        _uint(20, window.after_trial or None),
    )


def _level(field: int, reading: Reading | None, model_bytes: int | None) -> bytes:
    return (
        _nested(field, *_in_order((reading.allocated_bytes, reading.inactive_split_bytes, model_bytes)))
        if reading
        else b""
    )


def oom(event: Oom) -> bytes:
    reading, line = event.reading, event.line
    return _nested(
        3,
        _text(1, event.id),
        _key(2, _FIXED64) + struct.pack("<d", event.at),
        _uint(3, event.steps),
        _uint(4, event.state == _recovery.FATAL),
        _uint(5, event.device),
        _uint(6, event.requested_bytes),
        _uint(7, event.free_bytes),
        _uint(8, event.total_bytes),
        _uint(9, event.cap_bytes),
        _uint(10, reading.allocated_bytes if reading else None),
        _uint(11, reading.reserved_bytes if reading else None),
        _uint(12, reading.inactive_split_bytes if reading else None),
        _text(13, event.source),
        *(_text(14, uuid) for uuid in event.gpu_uuids),
        _text(15, event.phase),
        _nested(16, _path(1, line.file), _uint(2, line.number), _text(3, line.function)) if line else b"",
        breakdown(event.breakdown, field=17) if event.breakdown else b"",
        _uint(18, event.largest_free_bytes),
        _path(19, event.snapshot),
        _uint(20, _RECOVERIES.get(event.state)),
        _uint(21, event.unlisted or None),
        _uint(22, event.only_if_full or None),
    )


def breakdown(taken: Breakdown, *, field: int = 5) -> bytes:
    return _nested(
        field,
        _uint(1, taken.steps),
        *map(_parts, taken.devices),
        _uint(3, taken.parameters),
        _uint(4, taken.trainable_parameters),
        _uint(5, taken.waiting_weights_bytes),
        _nested(6, *_in_order(taken.settings)),
    )


def _parts(parts: DeviceBreakdown) -> bytes:
    return _nested(2, *_in_order(parts[:-1]), *(_nested(9, *_in_order(pile)) for pile in parts.tensor_groups))


def _in_order(values: Settings | tuple[int | str | None, ...]) -> list[bytes]:
    """For a tuple whose members are its message's fields, from 1 on."""
    numbered = enumerate(values, 1)
    return [_text(field, value) if isinstance(value, str) else _uint(field, value) for field, value in numbered]


def goodbye(exit_status: int | None) -> bytes:
    return _nested(4, _uint(1, exit_status))


def with_ack_id(message: bytes, ack_id: int) -> bytes:
    return message + _uint(15, ack_id)


def agent_message(data: bytes) -> AgentMessage:
    fields = _decode(data)
    ack_id, risk = fields.get(2), fields.get(4)
    return AgentMessage(
        poll=1 in fields,
        ack_id=ack_id if isinstance(ack_id, int) else None,
        refused=3 in fields,
        notice=_notice(_decode(risk)) if isinstance(risk, bytes) else None,
    )


def _notice(fields: dict[int, int | bytes]) -> Notice:
    texts = {field: value.decode(errors="replace") for field, value in fields.items() if isinstance(value, bytes)}
    numbers = {field: value for field, value in fields.items() if isinstance(value, int)}
    risk = Risk(texts.get(2, ""), texts.get(3, ""), numbers.get(4, 0), numbers.get(5), texts.get(6, ""))
    return Notice(texts.get(1, ""), risk if texts.get(1) else None, bool(numbers.get(7)))


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _key(field: int, kind: int) -> bytes:
    return _varint(field << 3 | kind)


def _uint(field: int, value: int | None) -> bytes:
    return b"" if value is None or value < 0 else _key(field, _VARINT) + _varint(min(value, (1 << 64) - 1))


def _nested(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _key(field, _BYTES) + _varint(len(body)) + body


def _text(field: int, value: str) -> bytes:
    return _nested(field, value[:_TEXT_LIMIT].encode(errors="replace")) if value else b""


def _path(field: int, path: str) -> bytes:
    return _text(field, path if len(path) <= _TEXT_LIMIT else "…" + path[1 - _TEXT_LIMIT :])


def _decode(data: bytes) -> dict[int, int | bytes]:
    """The last value of each field. Fields that a newer agent adds come out too, and are ignored."""
    fields: dict[int, int | bytes] = {}
    at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        if key & 7 == _VARINT:
            fields[key >> 3], at = _read_varint(data, at)
            continue
        length, at = _read_varint(data, at) if key & 7 == _BYTES else ({_FIXED64: 8, _FIXED32: 4}[key & 7], at)
        fields[key >> 3] = data[at : at + length]
        at += length
    return fields


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
