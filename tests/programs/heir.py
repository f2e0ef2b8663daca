"""Connects to the agent, dies, and leaves the connection to a child, which speaks once a line is typed."""

import os
import sys
import time

from rankmem._reporter import METHOD
from rankmem._transport import Stream
from rankmem_proto.v1.rank_pb2 import Identity, RankMessage

stream = Stream(os.environ["RANKMEM_SOCKET"], METHOD)
if os.fork():
    os._exit(0)
sys.stdin.readline()
stream.send(RankMessage(identity=Identity(process_id="heir", job_id="heir")).SerializeToString())
while True:
    stream.receive()
    stream.flush()
    time.sleep(0.1)
