"""Puts the collector together."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web

from rankmem_collector.alerting.push import pushing
from rankmem_collector.alerting.settings import AlertSettings
from rankmem_collector.health import Health
from rankmem_collector.history.keeper import History
from rankmem_collector.history.settings import HistorySettings
from rankmem_collector.ingest import ingest_service
from rankmem_collector.pages.routes import page_routes
from rankmem_collector.query import query_service
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.web import application
from rankmem_proto import channels
from rankmem_proto.address import Address, SetupError, listening_socket

SWEEP_SECONDS = 1.0


@dataclass(frozen=True)
class CollectorSettings:
    listen: Address
    http: Address
    insecure: bool = False  # may listen beyond loopback
    alerts: AlertSettings = field(default_factory=AlertSettings)
    history: HistorySettings | None = None  # None stores nothing


@dataclass(frozen=True)
class RunningCollector:
    fleet: Fleet
    history: History
    target: str  # for gRPC
    http_url: str


@contextlib.asynccontextmanager
async def running_collector(settings: CollectorSettings) -> AsyncIterator[RunningCollector]:
    fleet, health = Fleet(settings.alerts.thresholds), Health()
    fleet.labels = settings.alerts.labels
    async with contextlib.AsyncExitStack() as stack:
        http_socket = stack.enter_context(listening_socket(settings.http, beyond_loopback=settings.insecure))
        http_url = f"http://{_reachable(*http_socket.getsockname()[:2])}"
        # grpcio says little when it cannot bind, so the address is tried first.
        with listening_socket(settings.listen, beyond_loopback=settings.insecure) as trial:
            host = trial.getsockname()[0]
        # Entered before the server, so that it stores the live jobs after their last report.
        history = await stack.enter_async_context(History(fleet, health, settings.history).running())
        await stack.enter_async_context(pushing(fleet, settings.alerts, health.registry))
        server = channels.new_server(
            ingest_service(fleet, health),
            query_service(fleet, history, http_url),
            message_limit_bytes=channels.REPORT_LIMIT_BYTES,
        )
        try:
            port = server.add_insecure_port(str(Address(host, settings.listen.port)))
        except RuntimeError:
            raise SetupError(f"cannot listen on {settings.listen}") from None
        await server.start()
        stack.push_async_callback(server.stop, None)

        app = application(fleet, health)
        app.add_routes(page_routes(fleet, history))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, http_socket).start()

        stack.callback(asyncio.create_task(_sweep(fleet)).cancel)
        yield RunningCollector(
            fleet, history, str(Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)), http_url
        )


async def _sweep(fleet: Fleet) -> None:
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        fleet.sweep()


def _reachable(host: str, port: int) -> Address:
    return Address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
