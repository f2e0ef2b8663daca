"""The page's addresses."""

from aiohttp import web

from rankmem_collector.history.service import History
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.web.api import HEADERS, Api
from rankmem_collector.web.one_file import live_page, policy


def page_routes(fleet: Fleet, history: History) -> list[web.RouteDef]:
    async def page(request: web.Request) -> web.Response:
        headers = {**HEADERS, "Content-Security-Policy": f"{policy(live=True)}; frame-ancestors 'none'"}
        return web.Response(text=live_page(), content_type="text/html", headers=headers)

    api = Api(fleet, history)
    return [web.get("/", page), web.get("/api/jobs", api.jobs), web.get("/api/job", api.job)]
