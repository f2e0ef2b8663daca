"""The probe's own HTTP/2, against a real grpcio server."""

import concurrent.futures
import contextlib
import random
import select
import threading
import time

import grpc
import pytest

from rankmem._transport import Stream
from rankmem_proto import channels

METHOD = "/test.Service/Talk"


@pytest.fixture
def path(bare_host):
    return str(bare_host.socket)


@contextlib.contextmanager
def serving(path, talk, options=()):
    handler = grpc.method_handlers_generic_handler(
        "test.Service", {"Talk": grpc.stream_stream_rpc_method_handler(talk)}
    )
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, handlers=[handler], options=options)
        server.add_insecure_port(channels.unix_target(path))
        server.start()
        try:
            yield
        finally:
            server.stop(None).wait()


def echo(requests, context):
    yield from requests


def exchange(stream, messages, replies):
    """Sends as the probe does, only while nothing is waiting, until that many replies have come."""
    unsent, received, deadline = list(reversed(messages)), [], time.monotonic() + 90
    while len(received) < replies:
        assert time.monotonic() < deadline, f"stalled after {len(received)} replies"
        stream.flush()
        if unsent and not stream.congested:
            stream.send(unsent.pop())
        else:
            select.select([stream], [stream] if stream.wants_to_write else [], [], 0.1)
        received += stream.receive()
    return received


@pytest.mark.parametrize(
    "options",
    [(), (("grpc.http2.bdp_probe", 0),), (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))],
    ids=["stock", "as the agent", "small window"],
)
def test_many_and_large_messages_cross_both_ways_whole_and_in_order(path, options):
    chance = random.Random(0)
    sizes = [0, 1, 16379, 16380, 65530, 65531, 1 << 20, 3 << 20, *(chance.randrange(400) for _ in range(1000))]
    chance.shuffle(sizes)
    messages = [chance.randbytes(size) for size in sizes]
    with serving(path, echo, options), contextlib.closing(Stream(path, METHOD)) as stream:
        assert exchange(stream, messages, len(messages)) == messages


def test_a_server_that_stops_reading_never_blocks_the_writer_and_loses_nothing(path):
    reading = threading.Event()

    def late_echo(requests, context):
        reading.wait(90)
        yield from requests

    with serving(path, late_echo, [("grpc.http2.bdp_probe", 0)]), contextlib.closing(Stream(path, METHOD)) as stream:
        messages = [bytes([number]) * 10_000 for number in range(200)]
        for message in messages:
            stream.send(message)
            stream.flush()
        assert stream.congested
        reading.set()
        assert exchange(stream, [], len(messages)) == messages


def test_what_waits_for_such_a_server_is_bounded(path):
    with serving(path, echo), contextlib.closing(Stream(path, METHOD)) as stream, pytest.raises(OSError):
        for _ in range(100):
            stream.send(bytes(100_000))
            stream.flush()  # never receiving, so the window never opens


def test_it_answers_keepalive_pings(path):
    def slow_echo(requests, context):
        for request in requests:
            time.sleep(3)
            yield request

    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.ping_timeout_ms", 2000)]
    with serving(path, slow_echo, options), contextlib.closing(Stream(path, METHOD)) as stream:
        assert exchange(stream, [b"still here"], 1) == [b"still here"]


def test_a_last_message_arrives_before_the_end_of_the_stream_is_an_error(path):
    def refuse(requests, context):
        yield b"no"
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no")

    with serving(path, refuse), contextlib.closing(Stream(path, METHOD)) as stream:
        assert exchange(stream, [], 1) == [b"no"]
        with pytest.raises(OSError):
            exchange(stream, [], 1)


def test_a_restart_of_the_server_ends_the_stream_and_a_new_one_works(path):
    with pytest.raises(OSError):
        Stream(path, METHOD)
    for _ in range(2):
        with serving(path, echo):
            stream = Stream(path, METHOD)
            assert exchange(stream, [b"hello"], 1) == [b"hello"]
        with contextlib.closing(stream), pytest.raises(OSError):
            exchange(stream, [], 1)
