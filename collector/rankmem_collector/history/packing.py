"""Records as the blobs of a row. Each blob has a checksum and names its kind, so it can be read without the schema."""

import json
import zlib
from dataclasses import replace
from typing import Any

from rankmem_collector.history.records import Document, Record
from rankmem_collector.history.timeline import Timeline

ITEMS_AT_ONCE = 64
_encode = json.JSONEncoder(separators=(",", ":")).encode


class DamageError(Exception):
    """The file does not hold what was written."""


def pack(record: Record) -> dict[str, bytes]:
    head = {"uid": record.uid, "links": sorted(record.links), "ending": record.ending, "as_of": record.as_of}
    until = {"running_until": record.running_until}
    contents = {
        "entry": record.entry() | until,
        "record": {"record_id": record.record_id, **head, **until, "job": record.job},
        "timeline": record.timeline.document(),
    }
    return {kind: zlib.compress(_json({kind: content}).encode()) for kind, content in contents.items()}


def _json(content: Any) -> str:
    """The encoder holds the interpreter until it is done, so a large job's ranks go to it a few at a time."""
    if isinstance(content, dict):
        return "{" + ",".join(f"{_encode(str(key))}:{_json(value)}" for key, value in content.items()) + "}"
    if isinstance(content, list):
        pieces = (content[start : start + ITEMS_AT_ONCE] for start in range(0, len(content), ITEMS_AT_ONCE))
        return "[" + ",".join(_encode(piece)[1:-1] for piece in pieces) + "]"
    return _encode(content)


def unpack_entry(blob: object, now: float) -> Document:
    entry: Document = _content(blob, "entry")
    if now > entry.pop("running_until") and entry["outcome"] == "running":
        entry["outcome"] = "unknown" if entry["oom_cause"] is None else "oom"
        entry["stuck_rank"] = None
    return entry


def unpack_record(blob: object) -> Record:
    content = _content(blob, "record")
    fields = {key: content[key] for key in ("record_id", "uid", "ending", "as_of", "running_until", "job")}
    return Record(links=frozenset(content["links"]), **fields)


def with_timeline(record: Record, blob: object) -> Record:
    return replace(record, timeline=Timeline.from_document(_content(blob, "timeline")))


def _content(blob: Any, kind: str) -> Any:
    try:
        return json.loads(zlib.decompress(blob))[kind]
    except (zlib.error, ValueError, TypeError, KeyError):
        raise DamageError(f"a job's {kind} fails its checksum") from None
