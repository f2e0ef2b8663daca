"""Asks a collector about jobs, directly or through the agent's socket."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import grpc

from rankmem_proto import channels, rpc
from rankmem_proto.address import SetupError
from rankmem_proto.local_socket import proof_of_identity
from rankmem_proto.v1.query_pb2 import DescribeRequest, Description, JobsRequest, RecordRequest, RecordsRequest

HISTORY_SECONDS = 30.0


class UnreachableError(SetupError):
    pass


class Client:
    def __init__(self, *, collector: str | None = None, socket_path: str | None = None) -> None:
        self._socket_path = socket_path
        self._target = collector or channels.unix_target(socket_path or "")
        self._name = f"the collector at {collector}" if collector else f"the agent at {socket_path}"

    def describe(self, timeout_seconds: float = 2.0) -> Description:
        description: Description = self._ask("Describe", DescribeRequest(), timeout_seconds)
        return description

    def jobs(self, request: JobsRequest, timeout_seconds: float = 5.0) -> list[dict[str, Any]]:
        return [json.loads(text) for text in self._ask("ListJobs", request, timeout_seconds).jobs]

    def entries(self, limit: int | None) -> tuple[list[dict[str, Any]], str]:
        reply = self._ask("ListRecords", RecordsRequest(limit=limit), HISTORY_SECONDS)
        return [json.loads(text) for text in reply.entries], reply.problem

    def record(self, record_id: str, *, with_timeline: bool) -> tuple[dict[str, Any] | None, str]:
        reply = self._ask("GetRecord", RecordRequest(record_id=record_id, with_timeline=with_timeline), HISTORY_SECONDS)
        return json.loads(reply.job) if reply.job else None, reply.problem

    def _ask(self, method: str, request: object, timeout_seconds: float) -> Any:
        try:
            with self._credentials() as metadata, channels.blocking_channel(self._target) as channel:
                return rpc.caller(channel, rpc.QUERY_SERVICE, method)(request, timeout_seconds, metadata)
        except grpc.RpcError as error:
            relayed = self._socket_path and (error.details() or "").startswith("the agent")
            raise UnreachableError(error.details() if relayed else f"{self._name} does not answer") from None
        except OSError:
            raise UnreachableError(f"{self._name} does not answer") from None

    @contextlib.contextmanager
    def _credentials(self) -> Iterator[list[tuple[str, str]]]:
        if self._socket_path is None:
            yield []
        else:
            with proof_of_identity(self._socket_path) as metadata:
                yield metadata
