"""Lets clients in, or refuses them, over gRPC and HTTP."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rankmem_collector.metrics.health import Health
from rankmem_proto.address import Address
from rankmem_proto.trust import Role, ServerTrust, bearer_digest, digest

OPEN_PATHS = {"/healthz"}
_UNIT = re.compile(r"(?:^|(?<!\\)[,+])OU=([^,+]*)")  # in a subject as RFC 2253 writes it


class AccessControl:
    """Checks each client's token or certificate, and counts the refusals."""

    def __init__(self, trust: ServerTrust, health: Health) -> None:
        self._trust, self._health = trust, health

    async def admit(self, context: Any, needed: Role) -> None:
        """Aborts the gRPC call unless its client has at least the role `needed`."""
        if self._trust.is_open:
            return
        offered = bearer_digest(dict(context.invocation_metadata() or ()).get("authorization", ""))
        subjects = context.auth_context().get("x509_subject") if self._trust.checks_certificates else None
        role = self._trust.role(offered, _UNIT.findall(subjects[0].decode(errors="replace")) if subjects else None)
        if role >= needed:
            return
        peer = re.sub(r"^ipv[46]:|:\d+$|%5[BD]", "", context.peer())
        if role == Role.READER:
            reason = "a reader cannot report; it takes an agent's token or certificate"
            self._health.refuse("not_an_agent", peer, reason)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        reason = "the token is wrong" if offered else "it needs a token (--token-file, or RANKMEM_TOKEN)"
        self._health.refuse("unauthenticated", peer, reason)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    def for_readers(self, method: Any) -> Callable[[Any, Any], Awaitable[Any]]:
        @functools.wraps(method)
        async def guarded(request: Any, context: Any) -> Any:
            await self.admit(context, Role.READER)
            return await method(request, context)

        return guarded

    def middleware(self, listening_as: str) -> Middleware:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path in OPEN_PATHS:
                return await handler(request)
            if self._trust.is_open:
                self._check_host(request, listening_as)
                return await handler(request)
            url_token = request.query.get("token", "").replace(" ", "+")  # a base64 token, pasted without escaping
            # Browsers keep cookies by host alone, and one host can have many collectors.
            cookie = f"rankmem-{digest(request.host)[:8]}"
            header = bearer_digest(request.headers.get("Authorization", ""))
            offered = digest(url_token) if url_token else header or request.cookies.get(cookie)
            if self._trust.role(offered, _units(request)) == Role.NONE:
                self._refuse(request, "the token is wrong" if offered else "it has no credentials")
            response = await handler(request)
            if url_token:
                response.set_cookie(cookie, digest(url_token), httponly=True, samesite="Lax", secure=request.secure)
            return response

        return guard

    def _refuse(self, request: web.Request, reason: str) -> None:
        self._health.refuse("unauthenticated", request.remote or "a client", reason)
        has_tokens = self._trust.reader_tokens or self._trust.agent_tokens
        needed = "a token: add ?token=TOKEN, or `Authorization: Bearer TOKEN`" if has_tokens else "a client certificate"
        raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"}, text=f"This needs {needed}.\n")

    def _check_host(self, request: web.Request, listening_as: str) -> None:
        """Stops DNS rebinding, in which a web page points its own name at loopback and reads what answers there."""
        host = re.sub(r":\d*$", "", request.headers.get("Host", "localhost")).strip("[]").lower().removesuffix(".")
        is_local = host in ("localhost", listening_as.lower()) or host.endswith(".localhost") or Address(host, 0).ip
        if not (is_local or self._trust.insecure):
            self._health.refuse("foreign_host", request.remote or "a client", f"it asked for the host {host[:100]!r}")
            raise web.HTTPForbidden(text="With no token this answers only to localhost; --insecure allows any name.\n")


def _units(request: web.Request) -> list[str] | None:
    """The organisational units (OUs) of the client's verified certificate, or None if it has none."""
    certificate = request.get_extra_info("peercert")
    if not certificate:
        return None
    return [value for part in certificate["subject"] for name, value in part if name == "organizationalUnitName"]
