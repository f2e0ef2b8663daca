"""The JSON behind the page. docs/json.md describes it."""

import asyncio
import re

import msgspec
from aiohttp import web

from rankmem_collector.history.service import History
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.reports import job_report
from rankmem_collector.web.cache import AnswerCache
from rankmem_core.report.entry import newest_first
from rankmem_core.report.views import JobRow, JobView, by_risk, job_row, job_view

DEFAULT_LIMIT = 100
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}


class Api:
    def __init__(self, fleet: Fleet, history: History) -> None:
        self._fleet, self._history = fleet, history
        self._rows, self._views = AnswerCache(self._list), AnswerCache(self._view)

    async def jobs(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", str(DEFAULT_LIMIT))
        if not re.fullmatch("[0-9]{1,9}", limit):
            return _reply({"error": "limit must be a whole number; 0 lists all"}, status=400)
        rows, problem = await self._rows.get()
        if wanted := request.query.get("search", "").casefold():
            rows = [row for row in rows if _mentions(row, wanted)]
        return _reply({"jobs": rows[: int(limit) or None], "total": len(rows), "problem": problem})

    async def job(self, request: web.Request) -> web.Response:
        wanted = request.query.get("id")
        if not wanted:
            return _reply({"error": "id is missing: give a record_id or a job_id"}, status=400)
        view, problem = await self._views.get(wanted)
        if view is None:
            error = problem or "this collector has no such job"
            return _reply({"error": error}, status=503 if problem else 404)
        return _reply({"job": view, "problem": problem})

    async def _list(self, _: str) -> tuple[list[JobRow], str | None]:
        entries, problem = await self._history.entries(None, None)
        live = {job.job_id: job for job in self._fleet.jobs() if job.ended_at is None}
        rows = []
        for entry in entries:
            job = live.pop(entry.job_id, None) if entry.outcome == "running" else None
            rows.append(job_row(entry, job_report(job, self._fleet) if job else None))
            if job:
                await asyncio.sleep(0)  # lets agents' reports in
        return sorted(rows, key=by_risk), problem

    async def _view(self, wanted: str) -> tuple[JobView | None, str | None]:
        record, problem = await self._history.record(wanted, None)
        if record is None and (runs := [row for row in (await self._rows.get())[0] if row.job_id == wanted]):
            record, problem = await self._history.record(newest_first(runs)[0].record_id, None)
        if record is None:
            return None, problem
        return await asyncio.to_thread(lambda: job_view(record.report(with_timeline=True))), problem


def _mentions(row: JobRow, folded: str) -> bool:
    return any(folded in name.casefold() for name in (row.job_id, row.user, row.program) if name)


def _reply(answer: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(answer)
    response = web.Response(body=body, status=status, headers=HEADERS, content_type="application/json")
    response.enable_compression()
    return response
