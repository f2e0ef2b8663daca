"""Limits the rate of each user's queries and control calls, since the agent relays queries to the collector."""

from typing import Any

import grpc

from rankmem_agent.ranks import peers
from rankmem_agent.ranks.quotas import OverLimitError, Quotas


class CallLimiter(grpc.GenericRpcHandler):
    """Wraps the ranks' handler. A server asks its first handler about every call, so this one can refuse any."""

    def __init__(self, ranks: grpc.GenericRpcHandler, quotas: Quotas) -> None:
        self._ranks = ranks
        self._quotas = quotas

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        handler = self._ranks.service(handler_call_details)
        if handler is not None or not handler_call_details.method.startswith("/rankmem."):
            return handler
        connection = peers.proven_connection(handler_call_details.invocation_metadata)
        user = connection.uid if connection else None
        try:
            self._quotas.charge_call(user)
        except OverLimitError as error:
            self._quotas.refused(user, error)
            return _refusing(str(error))
        return None


def _refusing(reason: str) -> Any:
    async def refuse(request: bytes, context: Any) -> None:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)

    return grpc.unary_unary_rpc_method_handler(refuse)
