"""gRPC servers and channels, with the options that both ends must agree on."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from rankmem_proto.credentials import Pems, Tls

KEEPALIVE_MS = 20_000
RANK_MESSAGE_LIMIT_BYTES = 256 << 10
NODE_CONNECTION_LIMIT, FLEET_CONNECTION_LIMIT = 4096, 32768
REPORT_LIMIT_BYTES = 16 << 20
LAST_CALLS_SECONDS = 2.0

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 3000),  # the default leaves a gap of two minutes after a restart
    ("grpc.max_receive_message_length", -1),  # a large job's report
    ("grpc.use_local_subchannel_pool", 1),
]
_NO_CHANNELZ = ("grpc.enable_channelz", 0)  # statistics that nothing reads, kept for each message
_REPORTING_OPTIONS = [_NO_CHANNELZ, ("grpc.http2.bdp_probe", 0)]  # or a ping would follow each reply


def unix_target(path: str | os.PathLike[str]) -> str:
    return "unix://" + quote(os.fsencode(os.path.abspath(path)))


def async_channel(target: str, tls: Pems | None = None, name: str = "") -> grpc.aio.Channel:
    """`name` is the one that the server's certificate must have."""
    if tls is None:
        return grpc.aio.insecure_channel(target, [*_CHANNEL_OPTIONS, *_REPORTING_OPTIONS])
    credentials, options = _secured(tls, name)
    return grpc.aio.secure_channel(target, credentials, [*options, *_REPORTING_OPTIONS])


def blocking_channel(target: str, tls: Pems | None = None, name: str = "") -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(target, _CHANNEL_OPTIONS)
    return grpc.secure_channel(target, *_secured(tls, name))


def _secured(tls: Pems, name: str) -> tuple[grpc.ChannelCredentials, list[tuple[str, Any]]]:
    options: list[tuple[str, Any]] = [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", name)]
    return grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert), options


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    """Credentials that take up renewed files: grpcio calls `if_renewed` before each handshake."""
    in_use = tls.current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(in_use.key or b"", in_use.cert or b"")], in_use.ca)

    def if_renewed() -> Any:
        nonlocal in_use
        before, in_use = in_use, tls.current()
        return None if in_use is before else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed, in_use.ca is not None)


class _CallTracker(grpc.aio.ServerInterceptor):
    """Keeps the tasks of the calls in progress."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if task := asyncio.current_task():
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        return await continuation(handler_call_details)


@contextlib.asynccontextmanager
async def serving(
    *handlers: grpc.GenericRpcHandler, message_limit_bytes: int, connection_limit: int = FLEET_CONNECTION_LIMIT
) -> AsyncIterator[grpc.aio.Server]:
    """A server for `handlers` and the standard health service, stopped quietly at the end. The caller starts it."""
    options = [
        ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
        ("grpc.max_receive_message_length", message_limit_bytes),
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.bdp_probe", 0),  # bandwidth pings would wake every probe a second time for each sample
        ("grpc.max_allowed_incoming_connections", connection_limit),
        # After a restart all clients call at once, and by default those past the first thousand are cancelled.
        ("grpc.server.max_pending_requests", connection_limit),
        ("grpc.server.max_pending_requests_hard_limit", connection_limit),
        _NO_CHANNELZ,
    ]
    calls = _CallTracker()
    server = grpc.aio.server(handlers=handlers, interceptors=[calls], options=options)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    try:
        yield server
    finally:
        await server.stop(None)
        # grpcio prints a traceback for each call that is still winding up when the event loop ends.
        if calls.tasks:
            await asyncio.wait(calls.tasks, timeout=LAST_CALLS_SECONDS)
        await asyncio.sleep(0.01)  # for grpcio's own tasks, which wait on those of the calls
