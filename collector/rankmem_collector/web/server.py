"""The collector's HTTP side."""

import asyncio
import ssl
from itertools import chain

from aiohttp import web
from aiohttp.typedefs import Middleware
from isal import isal_zlib
from prometheus_client import generate_latest

from rankmem_collector.metrics.health import Health
from rankmem_collector.metrics.scrape import Scraper
from rankmem_collector.metrics.text import Block, families
from rankmem_proto.credentials import Tls

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def _body(blocks: list[Block], own: bytes, compress: bool) -> bytes:
    pieces = chain(families(blocks), [own])
    if not compress:
        return b"".join(pieces)
    packer = isal_zlib.compressobj(
        1, wbits=isal_zlib.MAX_WBITS | 16
    )  # gzip; zlib would take half of a large scrape's time
    return b"".join([*map(packer.compress, pieces), packer.flush()])


def application(scraper: Scraper, health: Health, guard: Middleware) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        compress = "gzip" in request.headers.get("Accept-Encoding", "")
        body = await asyncio.to_thread(_body, await scraper.scrape(), generate_latest(health.registry), compress)
        return web.Response(
            body=body, headers={"Content-Type": TEXT_FORMAT} | ({"Content-Encoding": "gzip"} if compress else {})
        )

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
