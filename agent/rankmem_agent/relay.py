"""Passes questions from the agent's socket on to the collector, narrowed to the caller's own jobs."""

from typing import Any

import grpc

from rankmem_agent import peers
from rankmem_proto import rpc
from rankmem_proto.v1.query_pb2 import DescribeRequest, JobsRequest

TIMEOUT_SECONDS = 10.0


def query_relay(collector: grpc.aio.Channel) -> grpc.GenericRpcHandler:
    async def forward(method: str, request: object, context: Any) -> Any:
        try:
            return await rpc.caller(collector, rpc.QUERY_SERVICE, method)(request, timeout=TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), "the agent cannot reach its collector")

    async def describe(request: DescribeRequest, context: Any) -> Any:
        return await forward("Describe", request, context)

    async def list_jobs(request: JobsRequest, context: Any) -> Any:
        peer = peers.identify(context)
        if not peer.HasField("uid"):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the agent cannot tell which user is asking")
        if peer.uid != 0:
            request.uid = peer.uid
        return await forward("ListJobs", request, context)

    return rpc.handlers(rpc.QUERY_SERVICE, Describe=describe, ListJobs=list_jobs)
