"""The JSON behind the page. docs/page.md describes it."""

import asyncio
import gzip
import json
import re
from dataclasses import asdict

from aiohttp import web

from rankmem_collector.history.keeper import History
from rankmem_collector.history.records import Document
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.reports import job_document
from rankmem_collector.web.sharing import Shared
from rankmem_collector.web.verdicts import brief_verdict, by_risk
from rankmem_collector.web.views import glance, job_view

DEFAULT_LIMIT = 100
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
_SEARCHED = ("job_id", "user", "program")


class Api:
    def __init__(self, fleet: Fleet, history: History) -> None:
        self._fleet, self._history = fleet, history
        self._rows, self._views = Shared(self._list), Shared(self._view)

    async def jobs(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", str(DEFAULT_LIMIT))
        if not re.fullmatch("[0-9]{1,9}", limit):
            return await _reply(request, {"error": "limit must be a whole number; 0 lists all"}, status=400)
        rows, problem = await self._rows.get()
        if wanted := request.query.get("search", "").casefold():
            rows = [row for row in rows if any(wanted in str(row.get(key) or "").casefold() for key in _SEARCHED)]
        return await _reply(request, {"jobs": rows[: int(limit) or None], "total": len(rows), "problem": problem})

    async def job(self, request: web.Request) -> web.Response:
        wanted = request.query.get("id")
        if not wanted:
            return await _reply(request, {"error": "id is missing: give a record_id or a job_id"}, status=400)
        view, problem = await self._views.get(wanted)
        if view is None:
            error = problem or "this collector has no such job"
            return await _reply(request, {"error": error}, status=503 if problem else 404)
        return await _reply(request, {"job": view, "problem": problem})

    async def _list(self, _: str) -> tuple[list[Document], str | None]:
        entries, problem = await self._history.entries(None, None)
        live = {job.job_id: job for job in self._fleet.jobs() if job.ended_at is None}
        rows = []
        for entry in entries:
            if entry.get("outcome") == "running" and (job := live.pop(entry["job_id"], None)):
                rows.append(entry | glance(job_document(job, self._fleet)))
                await asyncio.sleep(0)  # reports come first
            else:
                rows.append(entry | {"verdict": asdict(brief_verdict(entry)), "stack": {}})
        return sorted(rows, key=by_risk), problem

    async def _view(self, wanted: str) -> tuple[Document | None, str | None]:
        record, problem = await self._history.record(wanted, None)
        if record is None:
            runs = [row for row in (await self._rows.get())[0] if row.get("job_id") == wanted]
            if not runs:
                return None, problem
            newest = max(runs, key=lambda row: row.get("started_at") or 0)
            record, problem = await self._history.record(newest["record_id"], None)
        if record is None:
            return None, problem
        return await asyncio.to_thread(lambda: job_view(record.document(with_timeline=True))), problem


async def _reply(request: web.Request, answer: Document, status: int = 200) -> web.Response:
    headers = {**HEADERS, "Content-Type": "application/json", "Vary": "Accept-Encoding"}
    body = await asyncio.to_thread(lambda: json.dumps(answer, separators=(",", ":")).encode())
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = await asyncio.to_thread(gzip.compress, body, 1), "gzip"
    return web.Response(body=body, status=status, headers=headers)
