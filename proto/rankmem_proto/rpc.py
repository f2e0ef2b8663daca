"""Binds the services of `rankmem.v1` to grpcio.

grpcio's own generated stubs refuse any grpcio older than their generator, so methods are bound from the descriptors.
"""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from rankmem_proto.v1 import collector_pb2, control_pb2, query_pb2, rank_pb2

RANK_SERVICE: ServiceDescriptor = rank_pb2.DESCRIPTOR.services_by_name["RankService"]
COLLECTOR_SERVICE: ServiceDescriptor = collector_pb2.DESCRIPTOR.services_by_name["CollectorService"]
CONTROL_SERVICE: ServiceDescriptor = control_pb2.DESCRIPTOR.services_by_name["ControlService"]
QUERY_SERVICE: ServiceDescriptor = query_pb2.DESCRIPTOR.services_by_name["QueryService"]


def handlers(service: ServiceDescriptor, **methods: Callable[..., Any]) -> grpc.GenericRpcHandler:
    """Serves `service` with a function for each method.

    Streams hand over undecoded bytes, so that a handler can refuse a malformed message in its own words.
    """
    bound: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in service.methods:
        request, reply = _message_types(method)
        if method.client_streaming:
            bound[method.name] = grpc.stream_stream_rpc_method_handler(
                methods[method.name], response_serializer=reply.SerializeToString
            )
        else:
            bound[method.name] = grpc.unary_unary_rpc_method_handler(
                methods[method.name], request.FromString, reply.SerializeToString
            )
    return grpc.method_handlers_generic_handler(service.full_name, bound)


def caller(channel: grpc.Channel | grpc.aio.Channel, service: ServiceDescriptor, name: str) -> Any:
    """The callable for one method of `service` on a blocking or asyncio channel."""
    method = service.methods_by_name[name]
    request, reply = _message_types(method)
    bind = channel.stream_stream if method.client_streaming else channel.unary_unary
    return bind(f"/{service.full_name}/{name}", request.SerializeToString, reply.FromString)


def _message_types(method: MethodDescriptor) -> tuple[Any, Any]:
    return GetMessageClass(method.input_type), GetMessageClass(method.output_type)
