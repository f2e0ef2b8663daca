"""Reports as JSON text, and as their wider or narrower types."""

import json
from typing import TypeVar

import msgspec

Target = TypeVar("Target", bound=msgspec.Struct)


def compact_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def indented_json(value: object) -> str:
    """In ASCII, so that it is safe in any terminal."""
    return json.dumps(msgspec.to_builtins(value), indent=2)


def recast(source: msgspec.Struct, target: type[Target], **more: object) -> Target:
    """A `target` with the fields that it shares with `source`, and `more`."""
    shared = {name: getattr(source, name) for name in source.__struct_fields__ if hasattr(target, name)}
    return target(**shared | more)
