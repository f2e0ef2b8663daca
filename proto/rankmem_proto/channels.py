"""gRPC servers and channels, with the options that both ends must agree on."""

import os
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2_grpc

KEEPALIVE_MS = 20_000
RANK_MESSAGE_LIMIT_BYTES = 256 << 10
REPORT_LIMIT_BYTES = 16 << 20

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 3000),  # the default leaves a gap of two minutes after a restart
    ("grpc.max_receive_message_length", -1),  # a large job's report
    ("grpc.use_local_subchannel_pool", 1),
]


def unix_target(path: str | os.PathLike[str]) -> str:
    return "unix://" + quote(os.fsencode(os.path.abspath(path)))


def async_channel(target: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)


def blocking_channel(target: str) -> grpc.Channel:
    return grpc.insecure_channel(target, _CHANNEL_OPTIONS)


def new_server(*handlers: grpc.GenericRpcHandler, message_limit_bytes: int) -> grpc.aio.Server:
    """A server for `handlers` and the standard health service."""
    options = [
        ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
        ("grpc.max_receive_message_length", message_limit_bytes),
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.bdp_probe", 0),  # its pings would wake every probe a second time for each sample
    ]
    server = grpc.aio.server(handlers=handlers, options=options)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    return server
