"""Calls the agent's control service, on its socket."""

import grpc

from rankmem_agent.control import CONTROL_SERVICE
from rankmem_proto import channels, rpc
from rankmem_proto.address import SetupError
from rankmem_proto.local_socket import proof_of_identity
from rankmem_proto.v1.control_pb2 import AgentStatus, ControlRequest

ANSWER_SECONDS = 30.0  # longer than the agent waits for NVML


def ask_agent(socket_path: str, method: str, timeout_seconds: float = ANSWER_SECONDS) -> AgentStatus:
    silence = f"the agent at {socket_path} does not answer"
    try:
        with (
            proof_of_identity(socket_path) as metadata,
            channels.blocking_channel(channels.unix_target(socket_path)) as channel,
        ):
            call = rpc.caller(channel, CONTROL_SERVICE, method)
            status: AgentStatus = call(ControlRequest(), timeout_seconds, metadata)
            return status
    except (FileNotFoundError, ConnectionRefusedError):
        raise SetupError(f"no agent is listening at {socket_path}") from None
    except OSError as error:
        raise SetupError(f"cannot use {socket_path}: {error.strerror}" if error.errno else silence) from None
    except grpc.RpcError as error:
        is_silence = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        raise SetupError(silence if is_silence else error.details()) from None
