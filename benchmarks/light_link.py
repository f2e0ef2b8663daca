"""A stand-in for an agent's link to a collector: the real schedule and folding, on a lighter stream."""

import os
import random
import socket

from rankmem._transport import Stream
from rankmem_proto.address import Address
from rankmem_proto.rpc import COLLECTOR_SERVICE
from rankmem_proto.v1.collector_pb2 import CollectorMessage, NodeReport, Pace
from support.folder import Folder


class LightLink:
    def __init__(self, collector: str) -> None:
        self.sent = 0
        self._stream, self._folder = _light_stream(collector), Folder(Pace(), random.random())
        self._sent_sequence = self._answered_sequence = 0

    def add(self, report: NodeReport) -> None:
        if self._sent_sequence != self._answered_sequence:
            self._exchange()
        if folded := self._folder.add(report, awaits_answer=self._sent_sequence != self._answered_sequence):
            self._stream.send(folded.SerializeToString())
            self.sent, self._sent_sequence = self.sent + 1, folded.sequence
            self._exchange()

    def _exchange(self) -> None:
        for answer in map(CollectorMessage.FromString, self._stream.receive()):
            self._answered_sequence, self._folder.schedule.pace = answer.sequence, answer.pace
        self._stream.flush()


def _light_stream(collector: str) -> Stream:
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
