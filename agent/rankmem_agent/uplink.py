"""The agent's stream to a collector. Reports are kept until they are acknowledged."""

import asyncio
import contextlib
import logging
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping

import grpc

from rankmem_proto import rpc
from rankmem_proto.v1.collector_pb2 import NodeReport
from rankmem_proto.v1.rank_pb2 import Risk

log = logging.getLogger(__name__)

BUFFERED_REPORTS = 600  # ten minutes at the usual pace
BUFFERED_REPORTS_WITH_EVENTS = 3000
RETRY_SECONDS = 0.5


class Uplink:
    def __init__(self, channel: grpc.aio.Channel, target: str) -> None:
        self.channel = channel
        self.on_risks: Callable[[Mapping[str, Risk]], None] = lambda risks: None
        self._report = rpc.caller(channel, rpc.COLLECTOR_SERVICE, "Report")
        self._target = target
        self._agent_id = secrets.token_hex(8)
        self._sequence = 0
        self._waiting: OrderedDict[int, NodeReport] = OrderedDict()
        self._added = asyncio.Event()
        self._emptied = asyncio.Event()
        self._emptied.set()
        self._connected: bool | None = None

    def send(self, report: NodeReport) -> None:
        self._sequence += 1
        report.agent_id, report.sequence = self._agent_id, self._sequence
        self._waiting[self._sequence] = report
        if len(self._waiting) > BUFFERED_REPORTS:
            self._shed()
        self._emptied.clear()
        self._added.set()

    async def drained(self) -> None:
        await self._emptied.wait()

    async def run(self) -> None:
        while True:
            call = self._report()
            writer = asyncio.create_task(self._write(call))
            try:
                async for message in call:
                    self._acknowledged(message.sequence)
                    self.on_risks(message.risks)
            except grpc.aio.AioRpcError as error:
                self._failed(error)
            finally:
                writer.cancel()
                call.cancel()
            await asyncio.sleep(RETRY_SECONDS)

    async def _write(self, call: "grpc.aio.StreamStreamCall[NodeReport, object]") -> None:
        written = 0
        with contextlib.suppress(grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):  # the reader says why
            while True:
                self._added.clear()
                for report in [report for sequence, report in self._waiting.items() if sequence > written]:
                    await call.write(report)
                    written = report.sequence
                await self._added.wait()

    def _acknowledged(self, sequence: int) -> None:
        if not self._connected:
            log.info("reporting to the collector at %s", self._target)
            self._connected = True
        while self._waiting and next(iter(self._waiting)) <= sequence:
            self._waiting.popitem(last=False)
        if not self._waiting:
            self._emptied.set()

    def _failed(self, error: grpc.aio.AioRpcError) -> None:
        if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED) and self._waiting:
            log.warning("the collector refused a report: %s", error.details())
            self._acknowledged(next(iter(self._waiting)))  # sending it again would block all behind it
        elif self._connected is not False:
            log.warning("cannot reach the collector at %s; keeping reports until it answers", self._target)
            self._connected = False

    def _shed(self) -> None:
        """Drops the oldest report that holds only samples. OOMs and exits go last."""
        plain = (
            sequence
            for sequence, report in self._waiting.items()
            if sequence != self._sequence and not any(rank.ooms or rank.HasField("exit") for rank in report.ranks)
        )
        if (oldest := next(plain, None)) is not None:
            del self._waiting[oldest]
        elif len(self._waiting) > BUFFERED_REPORTS_WITH_EVENTS:
            self._waiting.popitem(last=False)
