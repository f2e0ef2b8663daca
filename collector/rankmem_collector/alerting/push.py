"""Pushes alerts straight to every Alertmanager peer, since a scrape and a rule add a minute.

An alert is sent again and again with a short life, and is left to lapse. Ending it outright would make it flap when a
second collector is still sending it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timezone
from urllib.parse import urlsplit

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Gauge

from rankmem_client.waiting import at_most
from rankmem_collector.alerting.outgoing import Key, OutgoingAlert, OutgoingAlerts
from rankmem_collector.alerting.settings import AlertSettings
from rankmem_collector.state.fleet import Fleet

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
POLLED_ALERTS_PER_SECOND = 8000  # so that thousands of firing alerts take under a tenth of a core
RESENDS_PER_LIFE = 4
RETRY_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0
LAST_PUSH_SECONDS = 2.0
BATCH = 500


@contextlib.asynccontextmanager
async def pushing(fleet: Fleet, settings: AlertSettings, registry: CollectorRegistry) -> AsyncIterator[None]:
    configured = Gauge("rankmem_collector_alertmanagers", "Alertmanagers that alerts are pushed to.", registry=registry)
    configured.set(len(settings.alertmanagers))
    failures = Counter("rankmem_collector_push_failures", "Pushes to Alertmanager that failed.", registry=registry)
    if not settings.alertmanagers:
        yield
        return
    outgoing = OutgoingAlerts(fleet)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session:
        peers = [_Peer(url, session, failures, settings.thresholds.lapse_seconds) for url in settings.alertmanagers]
        tasks = [asyncio.create_task(peer.keep_pushing(outgoing)) for peer in peers]  # a slow peer delays no other
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            last_pushes = (peer.post(list(outgoing.current().values())) for peer in peers)
            await at_most(LAST_PUSH_SECONDS, asyncio.gather(*last_pushes))  # `run` exits just after its job's OOM


class _Peer:
    def __init__(self, url: str, session: aiohttp.ClientSession, failures: Counter, life_seconds: float) -> None:
        self._url = url.rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts"
        self._name = urlsplit(url).netloc.rpartition("@")[2]  # with no password
        self._session = session
        self._failures = failures
        self._life_seconds = life_seconds
        self._working = True

    async def keep_pushing(self, outgoing: OutgoingAlerts) -> None:
        pushed: set[Key] = set()
        resent_at = 0.0
        while True:
            current = outgoing.current()
            resend_all = time.monotonic() - resent_at >= self._life_seconds / RESENDS_PER_LIFE
            # A job's alerts go together, so that those which must lapse together do.
            jobs = {job for job, _, _ in (current if resend_all else current.keys() - pushed)}
            if jobs and not await self.post([each for each in current.values() if each.job in jobs]):
                await asyncio.sleep(RETRY_SECONDS)
                continue
            pushed, resent_at = set(current), time.monotonic() if resend_all else resent_at
            await asyncio.sleep(max(POLL_SECONDS, len(current) / POLLED_ALERTS_PER_SECOND))

    async def post(self, outgoing: Sequence[OutgoingAlert]) -> bool:
        now = time.time()
        alerts = [
            {
                "labels": each.labels,
                "annotations": each.annotations,
                "startsAt": _stamp(min(max(each.starts_at, 0), now)),  # a node's clock may be ahead of ours
                "endsAt": _stamp(now + self._life_seconds),
            }
            for each in outgoing
        ]
        try:
            for start in range(0, len(alerts), BATCH):
                async with self._session.post(
                    self._url, json=alerts[start : start + BATCH], allow_redirects=False
                ) as reply:
                    if reply.status >= 300:
                        return self._failed(f"it answered {reply.status}")
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            return self._failed(getattr(error, "strerror", None) or type(error).__name__)
        if alerts and not self._working:
            log.info("Alertmanager at %s takes alerts again", self._name)
            self._working = True
        return True

    def _failed(self, reason: str) -> bool:
        self._failures.inc()
        if self._working:
            log.warning("cannot push alerts to Alertmanager at %s: %s; trying again", self._name, reason)
            self._working = False
        return False


def _stamp(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="milliseconds")
