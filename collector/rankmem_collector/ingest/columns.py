"""Reads a few fields of a nested message as flat columns, with no Python for each element.

Protobuf merges a message that comes more than once where one is expected, and joins its repeated fields. So a schema
in which every message is single and every leaf is repeated decodes the same bytes into a list for each leaf.
"""

from collections.abc import Iterable
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass


def columns_type(source: type[Message], paths: Iterable[str]) -> Any:
    """A message type with only the dotted `paths` of `source`. What an element leaves out takes no place in a column.

    A path that ends at a message gives a column of its undecoded bytes.
    """
    file, pool = FileDescriptorProto(name="columns.proto", syntax="proto3"), DescriptorPool()
    _describe(file.message_type.add(name="Columns"), source.DESCRIPTOR, [path.split(".") for path in paths])
    pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName("Columns"))


def _describe(message: DescriptorProto, source: Any, paths: list[list[str]]) -> None:
    for name in dict.fromkeys(path[0] for path in paths):
        original = source.fields_by_name[name]
        field = message.field.add(name=name, number=original.number, type=original.type)
        if deeper := [path[1:] for path in paths if path[0] == name and path[1:]]:
            field.label, field.type_name = FieldDescriptorProto.LABEL_OPTIONAL, name.title()
            _describe(message.nested_type.add(name=name.title()), original.message_type, deeper)
        else:
            field.label = FieldDescriptorProto.LABEL_REPEATED
            field.type = FieldDescriptorProto.TYPE_BYTES if original.message_type else original.type
