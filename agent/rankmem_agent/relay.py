"""Passes questions from the agent's socket on to the collector, narrowed to the caller's own jobs."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from rankmem_agent import peers
from rankmem_proto import rpc

TIMEOUT_SECONDS = 20.0
OPEN_TO_ALL = {"Describe"}  # any other question, however new, is narrowed or fails


def query_relay(collector: grpc.aio.Channel) -> grpc.GenericRpcHandler:
    def relay(method: str) -> Callable[[Any, Any], Awaitable[Any]]:
        async def forward(request: Any, context: Any) -> Any:
            if method not in OPEN_TO_ALL:
                peer = peers.identify(context)
                if not peer.HasField("uid"):
                    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the agent cannot tell which user is asking")
                if peer.uid != 0:
                    request.uid = peer.uid
            try:
                return await rpc.caller(collector, rpc.QUERY_SERVICE, method)(request, timeout=TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), "the agent cannot reach its collector")

        return forward

    return rpc.handlers(rpc.QUERY_SERVICE, **{method.name: relay(method.name) for method in rpc.QUERY_SERVICE.methods})
