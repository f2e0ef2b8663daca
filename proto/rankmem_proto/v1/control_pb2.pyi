from rankmem_proto.v1 import machine_pb2 as _machine_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ControlRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AgentStatus(_message.Message):
    __slots__ = ("version", "cards", "caller_pid", "in_host_pid_namespace")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    CALLER_PID_FIELD_NUMBER: _ClassVar[int]
    IN_HOST_PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    version: str
    cards: _machine_pb2.Cards
    caller_pid: int
    in_host_pid_namespace: bool
    def __init__(self, version: _Optional[str] = ..., cards: _Optional[_Union[_machine_pb2.Cards, _Mapping]] = ..., caller_pid: _Optional[int] = ..., in_host_pid_namespace: bool = ...) -> None: ...
