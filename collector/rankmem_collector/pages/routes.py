"""The page's addresses, and the JSON API behind it."""

import asyncio

from aiohttp import web

from rankmem_collector.history.keeper import History


def page_routes(history: History) -> list[web.RouteDef]:
    async def jobs(request: web.Request) -> web.Response:
        entries, problem = await history.entries(None, None)
        return await asyncio.to_thread(web.json_response, {"jobs": entries, "problem": problem})

    return [web.get("/api/jobs", jobs)]
