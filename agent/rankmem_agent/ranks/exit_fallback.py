"""The exit fallback, for a rank that dies of an OOM while its agent is frozen or down.

The probe sends one datagram to a second socket, where it waits in the kernel until an agent reads it.
"""

import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

from rankmem_agent.ranks.connections import CREDENTIALS
from rankmem_agent.ranks.messages import RefusedError, accepted
from rankmem_agent.ranks.peers import process_id, user_name
from rankmem_agent.ranks.quotas import OverLimitError, Quotas
from rankmem_proto.v1.observation_pb2 import Departure, Observation, Peer, RankEvent
from rankmem_proto.v1.rank_pb2 import RankMessage

KINDS = ("identity", "oom", "sample", "goodbye")  # a datagram's messages, in order
DATAGRAM_LIMIT_BYTES = 128 << 10
DATAGRAMS_PER_USER, ALLOWANCE_SECONDS = 64, 900.0
DATAGRAMS_PER_CYCLE = 1024  # twice the queue that systemd sets
REMEMBERED_PROCESSES = 4096


class ExitFallback:
    """Merges each datagram with what came over its sender's stream, so that the model sees one process end once."""

    def __init__(self, listener: socket.socket, quotas: Quotas, clock: Callable[[], float] = time.monotonic) -> None:
        self._listener, self._quotas, self._clock = listener, quotas, clock
        self._taken: Counter[int] = Counter()
        self._counted_since = clock()
        self._streaming: dict[str, list[RankMessage]] = {}  # by process: its datagram, held until it departs
        self._ended: dict[str, None] = {}  # processes whose end only a datagram told, the oldest first

    async def added_to(self, observations: AsyncIterator[Observation]) -> AsyncIterator[Observation]:
        async for observation in observations:
            self.add_to(observation)  # no await before it is spooled, or a shutdown could lose the datagrams
            yield observation

    def add_to(self, observation: Observation) -> None:
        both = observation.before_cards, observation.after_cards
        needs_merging = False
        for events in both:
            for event in events:
                if event.process_id in self._ended or event.HasField("departure"):
                    needs_merging = True
                elif event.message.HasField("identity"):
                    self._streaming.setdefault(event.process_id, [])
        unknown = [event for uid, pid, messages in self._received() for event in self._take(uid, pid, messages)]
        if needs_merging:
            for events in both:
                merged = list(self._merged(events))
                del events[:]
                events.extend(merged)
        observation.after_cards.extend(unknown)

    def _merged(self, events: Iterable[RankEvent]) -> Iterator[RankEvent]:
        for event in events:
            if event.HasField("departure"):
                for message in self._streaming.pop(event.process_id, ()):
                    yield RankEvent(process_id=event.process_id, message=message)
            if event.process_id not in self._ended:
                yield event

    def _take(self, uid: int, pid: int, messages: list[RankMessage]) -> list[RankEvent]:
        """Holds a datagram if its sender has a stream. Otherwise returns its events, with the sender's departure."""
        # A stream that was accepted only after its process had died has no PID.
        ids = [process_id(uid, each, messages[0].identity) for each in (pid, 0)]
        if streaming := next((each for each in ids if each in self._streaming), None):
            self._streaming[streaming] = messages
            return []
        if ids[0] in self._ended:
            return []
        self._ended |= dict.fromkeys(ids)
        while len(self._ended) > REMEMBERED_PROCESSES:
            del self._ended[next(iter(self._ended))]
        peer = Peer(uid=uid, user=user_name(uid))  # by now the PID may be someone else's
        events = [RankEvent(process_id=ids[0], peer=peer, message=message) for message in messages]
        return [*events, RankEvent(process_id=ids[0], departure=Departure())]

    def _received(self) -> Iterator[tuple[int, int, list[RankMessage]]]:
        for _ in range(DATAGRAMS_PER_CYCLE):
            try:
                # The buffer fits only the credentials, so the kernel passes us none of a sender's descriptors.
                data, control, flags, _ = self._listener.recvmsg(
                    DATAGRAM_LIMIT_BYTES, socket.CMSG_LEN(CREDENTIALS.size)
                )
            except OSError:
                return
            pid, uid, _ = CREDENTIALS.unpack(control[0][2])
            try:
                if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
                    raise RefusedError(f"an exit datagram has at most {DATAGRAM_LIMIT_BYTES} bytes, and no descriptors")
                self._charge(uid)
                yield uid, pid, _decoded(data)
            except RefusedError as error:
                self._quotas.refused(uid, error)

    def _charge(self, uid: int) -> None:
        if self._clock() - self._counted_since > ALLOWANCE_SECONDS:
            self._taken, self._counted_since = Counter(), self._clock()
        self._taken[uid] += 1
        if self._taken[uid] > DATAGRAMS_PER_USER:
            raise OverLimitError("last_words", f"{DATAGRAMS_PER_USER} exit datagrams in a quarter of an hour")


def _decoded(data: bytes) -> list[RankMessage]:
    """Each message follows its length, in four bytes."""
    messages: list[RankMessage] = []
    for kind in KINDS:
        end = 4 + int.from_bytes(data[:4], "big")
        message = accepted(data[4:end], first=not messages) if end <= len(data) else None
        if message is None or message.WhichOneof("kind") != kind:
            raise RefusedError("an exit datagram is an Identity, an Oom, a Sample and a Goodbye")
        messages.append(message)
        data = data[end:]
    return messages
