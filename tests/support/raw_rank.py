"""A bare stream to the agent, on the probe's own transport. It is cheap enough to open by the hundred."""

import contextlib
import os
import secrets

from rankmem._reporter import METHOD
from rankmem._transport import Stream
from rankmem_proto.v1.rank_pb2 import AgentMessage, Identity, RankMessage
from support.programs import require_root


@contextlib.contextmanager
def as_user(uid):
    """The kernel notes who connects."""
    require_root("play another user")
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


class RawRank:
    def __init__(self, socket_path, uid, **identity):
        with as_user(uid):
            self.stream = Stream(str(socket_path), METHOD)
        self.acknowledged, self.refusal, self.ended = 0, None, False
        self.sent = 0
        self._identity = {"process_id": secrets.token_hex(8), "job_id": "job", **identity}
        self.introduce()

    def introduce(self, **changes):
        self.say(identity=Identity(**self._identity | changes))

    def say(self, **kind):
        self.sent += 1
        self.stream.send(RankMessage(ack_id=self.sent, **kind).SerializeToString())

    def settled(self):
        """Writes and reads what it can, and returns whether the agent has taken everything or ended the stream."""
        try:
            for reply in map(AgentMessage.FromString, self.stream.receive()):
                self.acknowledged = max(self.acknowledged, reply.ack_id)
                self.refusal = reply.refusal or self.refusal
            self.stream.flush()
        except OSError:
            self.ended = True
        return self.ended or self.acknowledged == self.sent
