"""Holds the protocol to what older probes, agents and collectors rely on. baseline.txt has a line for each such thing.

Additions pass. Run this file to put them in the baseline too; it never takes a line out.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

BASELINE = Path(__file__).resolve().with_name("baseline.txt")
PROTO = BASELINE.parents[2] / "proto"


def current_files() -> list[FileDescriptorProto]:
    names = (".".join(path.relative_to(PROTO).with_suffix("").parts) for path in sorted(PROTO.rglob("*_pb2.py")))
    return [FileDescriptorProto.FromString(importlib.import_module(name).DESCRIPTOR.serialized_pb) for name in names]


def check(files: Iterable[FileDescriptorProto]) -> None:
    if broken := sorted(set(BASELINE.read_text().splitlines()) - set(_promises(files))):
        sys.exit("\n  ".join(["older peers rely on these, which were changed or removed; only add:", *broken]))


def _promises(files: Iterable[FileDescriptorProto]) -> Iterator[str]:
    """Names count as well as numbers, since recordings are JSON."""
    for file in files:
        yield from _types(file.package, file.message_type, file.enum_type)
        for service in file.service:
            yield f"{file.package}.{service.name} service"
            for method in service.method:
                request = "stream " * method.client_streaming + method.input_type[1:]
                reply = "stream " * method.server_streaming + method.output_type[1:]
                yield f"{file.package}.{service.name}.{method.name} ({request}) returns ({reply})"


def _types(scope: str, messages: Iterable[DescriptorProto], enums: Iterable[EnumDescriptorProto]) -> Iterator[str]:
    for enum in enums:
        yield f"{scope}.{enum.name} enum"
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"{name} {'map' if message.options.map_entry else 'message'}"
        for field in message.field:
            kind = field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            yield f"{name}.{field.name} = {field.number} {_presence(field, message)}{kind}"
        yield from _types(name, message.nested_type, message.enum_type)


def _presence(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    if field.proto3_optional:
        return "optional "
    if field.HasField("oneof_index"):
        return f"oneof({message.oneof_decl[field.oneof_index].name}) "
    return "repeated " if field.label == FieldDescriptorProto.LABEL_REPEATED else ""


if __name__ == "__main__":
    check(current_files())
    BASELINE.write_text("".join(f"{promise}\n" for promise in sorted(_promises(current_files()))))
