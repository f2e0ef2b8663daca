"""A stand-in agent's stream to a collector."""

import os
import socket

from rankmem._transport import Stream
from rankmem_proto.address import Address
from rankmem_proto.rpc import COLLECTOR_SERVICE


def light_stream(collector: str) -> Stream:
    """A real gRPC stream on a TCP connection of its own. Thousands of grpcio's would take more than the other core."""
    address = Address.parse(collector)
    with socket.socket(socket.AF_UNIX) as stand_in, socket.create_connection(address) as connection:
        stand_in.bind("")  # the probe's transport connects only to a unix socket
        stand_in.listen()
        stream = Stream(stand_in.getsockname(), f"/{COLLECTOR_SERVICE.full_name}/Report")
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        os.dup2(connection.fileno(), stream.fileno())
    return stream
