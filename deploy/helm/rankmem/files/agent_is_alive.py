"""The agent's liveness probe. A collector's outage or a sick driver is not its concern: no restart would help."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rankmem_proto.address import DEFAULT_SOCKET

# A reload of the host's systemd can take the devices from a running container, and only a new container gets them back.
if os.path.exists("/dev/nvidiactl") and not os.access("/dev/nvidiactl", os.R_OK | os.W_OK):
    sys.exit("this container may not open /dev/nvidiactl")
try:
    with grpc.insecure_channel(f"unix://{DEFAULT_SOCKET}") as channel:
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
except grpc.RpcError as error:
    sys.exit(f"the agent does not answer: {error.code().name}")
