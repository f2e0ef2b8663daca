"""The collector's HTTP side."""

import asyncio
import gzip
import ssl
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Middleware
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from rankmem_collector.health import Health
from rankmem_collector.metrics import fleet_metrics
from rankmem_collector.state.fleet import Fleet
from rankmem_proto.credentials import Tls

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class _Snapshot:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> list[Metric]:
        return self._families


def _snapshot(fleet: Fleet, health: Health) -> _Snapshot:
    own = list(health.registry.collect())
    for family in own:
        family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
    return _Snapshot([*fleet_metrics(fleet), *own])


def application(fleet: Fleet, health: Health, guard: Middleware) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, _snapshot(fleet, health))
        headers = {"Content-Type": TEXT_FORMAT}
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = await asyncio.to_thread(gzip.compress, body, 1), "gzip"
        return web.Response(body=body, headers=headers)

    async def healthy(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthy)])
    return app


def renewing_context(tls: Tls) -> ssl.SSLContext:
    """Hands each new connection over to the certificates as they are then."""

    def hand_over(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, context: object) -> None:
        connection.context = tls.current().server_context

    first = tls.current().server_context
    first.sni_callback = hand_over  # called for a client that sends no name, too
    return first
