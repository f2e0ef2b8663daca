"""Follows the fleet's jobs, stores them when something happens, and answers for live and stored jobs as one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from prometheus_client import Counter, Gauge

from rankmem_client.threads import in_own_thread
from rankmem_collector.history.database import HistoryError
from rankmem_collector.history.job_recorder import Trail
from rankmem_collector.history.records import Document, Record, newest_first
from rankmem_collector.history.settings import HistorySettings, Retention
from rankmem_collector.history.store import Store
from rankmem_collector.metrics.health import Health
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_collector.state.process import Process

TICK_SECONDS = 0.5
RETRY_SECONDS = 5.0
PRUNE_SECONDS = 3600.0
WRITE_SECONDS, READ_SECONDS, CLOSING_WRITE_SECONDS = 60.0, 8.0, 5.0
WAITING_JOBS = 200  # that the fleet has let go, and that stay in memory while the file cannot be written

Result = TypeVar("Result")


class History:
    """With no settings, as in the demo, nothing is stored and it answers for the fleet's jobs alone."""

    def __init__(self, fleet: Fleet, health: Health, settings: HistorySettings | None) -> None:
        self._fleet = fleet
        self._settings = settings
        self._retention = settings.retention if settings else Retention()
        self._store = Store(settings.folder, self._damaged, wall_clock=fleet.wall_clock) if settings else None
        self._trails: dict[Job, Trail] = {}
        self._writing, self._reading = asyncio.Semaphore(), asyncio.Semaphore()
        self._warned: set[str] = set()
        self._prune_at = fleet.clock()
        registry = health.registry
        self._writable = Gauge("rankmem_history_writable", "0 if the last write to history failed.", registry=registry)
        self._failures = Counter("rankmem_history_failed_writes", "Writes to history that failed.", registry=registry)
        self._damage = Counter("rankmem_history_damaged_files", "History files set aside.", registry=registry)
        self._dropped = Counter(
            "rankmem_history_dropped_jobs", "Jobs given up before they were stored.", registry=registry
        )
        self._writable.set(1)
        fleet.on_report = self._follow

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["History"]:
        async def keep() -> None:
            while True:
                await self.store_due()
                await asyncio.sleep(TICK_SECONDS)

        keeping = asyncio.create_task(keep())
        try:
            yield self
        finally:
            keeping.cancel()
            await self._store_all()

    async def entries(self, uid: int | None, limit: int | None) -> tuple[list[Document], str | None]:
        """Newest first, and why stored jobs are missing if they are. With a `uid`, only that user's."""
        held = []
        for trail in self._trails_of(uid):
            held.append(await trail.record(self._fleet, with_timeline=False))
            await asyncio.sleep(0)  # reports come first

        def read(store: Store) -> list[Document]:
            return store.entries(uid, limit) + [each.entry() for each in store.completed(held, with_timeline=False)]

        entries, problem = await self._read(read)
        by_id = {entry["record_id"]: entry for entry in entries or map(Record.entry, held)}
        return newest_first(list(by_id.values()))[:limit], problem

    async def record(self, record_id: str, uid: int | None) -> tuple[Record | None, str | None]:
        """With its timeline, and why what is stored of it is missing if it is."""
        stored, problem = await self._read(lambda store: store.get(record_id, uid))
        links = stored.links if stored else frozenset()
        for trail in reversed(self._trails_of(uid)):
            if trail.record_id == record_id or not trail.first_links.isdisjoint(links):
                held = await trail.record(self._fleet, with_timeline=True)
                if not problem:
                    completed, problem = await self._read(lambda store: store.completed([held], with_timeline=True))  # noqa: B023
                    held = completed[0] if completed else held
                return held, problem
        return stored, problem

    async def store_due(self) -> None:
        now = self._fleet.clock()
        if now >= self._prune_at:
            self._prune_at = now + PRUNE_SECONDS
            await self._write(lambda store: store.prune(self._retention), WRITE_SECONDS)
        for trail in list(self._trails.values()):
            if self._store and now >= trail.retry_at and trail.is_due(now, self._fleet.live_ranks):
                await self._save(trail, closing=False)
        self._let_go(now)

    def _let_go(self, now: float) -> None:
        held = set(self._fleet.jobs())
        gone = [trail for job, trail in self._trails.items() if job not in held]
        waiting = [trail for trail in gone if self._store and trail.is_due(now)]
        self._dropped.inc(len(waiting[:-WAITING_JOBS]))
        for trail in set(gone) - set(waiting[-WAITING_JOBS:]):
            del self._trails[trail.job]

    def _follow(self, job: Job, processes: Sequence[Process], at: float) -> None:
        if job not in self._trails:
            self._trails[job] = Trail(job, processes, self._fleet.clock())
        trail = self._trails[job]
        job.roster.settle()
        for process in processes:
            if process.number is not None:
                trail.timeline.add(at, process.track)

    def _trails_of(self, uid: int | None) -> list[Trail]:
        return [trail for job, trail in self._trails.items() if uid in (None, job.uid) and job.roster.latest()]

    async def _store_all(self) -> None:
        now = self._fleet.clock()
        unstored = [trail for trail in self._trails.values() if trail.is_due(now) or trail.job.ended_at is None]
        for trail in sorted(unstored, key=lambda trail: not trail.is_due(now)):
            began = self._fleet.clock()
            if not await self._save(trail, closing=True) and self._fleet.clock() - began >= CLOSING_WRITE_SECONDS:
                return  # the rest would wait as long

    async def _save(self, trail: Trail, *, closing: bool) -> bool:
        if self._store is None:
            return True
        events, seconds = trail.events(), CLOSING_WRITE_SECONDS if closing else WRITE_SECONDS
        if not trail.job.roster.latest():  # its processes turned out to belong to another job
            saved = not trail.is_stored or await self._write(lambda store: store.forget(trail.record_id), seconds)
        else:
            try:
                record = await trail.record(self._fleet, with_timeline=True, closing=closing)
            except Exception as error:  # one odd job must not keep the others out
                saved = self._failed(error)
            else:
                saved = await self._write(lambda store: store.save(record, self._retention), seconds)
        if saved:
            trail.mark_stored(events, self._fleet.clock())
        else:
            trail.retry_at = self._fleet.clock() + RETRY_SECONDS
        return saved

    async def _write(self, work: Callable[[Store], None], timeout_seconds: float) -> bool:
        if store := self._store:
            try:
                await in_own_thread(lambda: work(store), turns=self._writing, timeout_seconds=timeout_seconds)
            except Exception as error:
                return self._failed(error)
            self._writable.set(1)
        return True

    async def _read(self, work: Callable[[Store], Result]) -> tuple[Result | None, str | None]:
        if store := self._store:
            try:
                return await in_own_thread(lambda: work(store), turns=self._reading, timeout_seconds=READ_SECONDS), None
            except (HistoryError, asyncio.TimeoutError) as error:
                return None, self._describe(error)
        return None, None

    def _failed(self, error: Exception) -> bool:
        self._writable.set(0)
        self._failures.inc()
        self._warn(f"history is not being kept: {self._describe(error)}")
        return False

    def _damaged(self, message: str) -> None:
        self._damage.inc()
        self._warn(message)

    def _warn(self, message: str) -> None:
        if self._settings and message not in self._warned:
            self._warned.add(message)
            self._settings.warn(message)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, asyncio.TimeoutError):
            return f"the file in {self._settings and self._settings.folder} is locked, or its disk does not answer"
        return str(error) if isinstance(error, HistoryError) else f"{type(error).__name__}: {error}"
