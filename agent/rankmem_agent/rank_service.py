"""Serves the ranks' streams, and gathers what they say for the agent's next cycle."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rankmem_agent import peers
from rankmem_agent.exits import exit_of
from rankmem_agent.rank_messages import RefusedError, check
from rankmem_proto import rpc
from rankmem_proto.v1.observation_pb2 import Departure, Peer, RankEvent
from rankmem_proto.v1.rank_pb2 import AgentMessage, Poll, RankMessage, Risk

log = logging.getLogger(__name__)

POLL_WAIT_SECONDS = 0.05  # a rank that is busy holding the GIL is heard next cycle instead
ACK_HOLD_SECONDS = 0.1  # of the 250 ms that a probe waits
LAST_WORDS_SECONDS = 0.5
RECONNECT_SECONDS = 5.0
MESSAGES_PER_CYCLE = 64  # a rank that sends more is not read until the next one
OUTBOX_LIMIT = 1024

_POLL = AgentMessage(poll=Poll())
_NO_RISK = Risk()


@dataclass
class _Process:
    id: str
    peer: Peer
    outbox: asyncio.Queue[AgentMessage] | None = None  # None between streams
    stream_changed: asyncio.Event = field(default_factory=asyncio.Event)
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    messages_this_cycle: int = 0
    said_goodbye: bool = False
    risk_id: str | None = None  # the last that was sent on this stream
    reserved: list[tuple[int, int]] = field(default_factory=list)
    reserving: bool = True  # its reserved memory moved between its last two samples


class RankService:
    def __init__(self) -> None:
        self.urgent = asyncio.Event()  # something happened that should not wait for the next cycle
        self._processes: dict[str, _Process] = {}
        self._events: list[RankEvent] = []
        self._cycle_ended = asyncio.Event()
        self._next_cycle_ended = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def handlers(self) -> grpc.GenericRpcHandler:
        return rpc.handlers(rpc.RANK_SERVICE, Watch=self._watch)

    def pids(self) -> set[int]:
        return {process.peer.pid for process in self._processes.values() if process.peer.pid}

    def begin_cycle(self) -> None:
        self.urgent.clear()
        self._cycle_ended, self._next_cycle_ended = self._next_cycle_ended, asyncio.Event()
        for process in self._processes.values():
            process.messages_this_cycle = 0

    def end_cycle(self) -> None:
        self._cycle_ended.set()

    async def poll(self, *, only_reserving: bool = False) -> list[RankEvent]:
        """Asks the ranks for samples, and returns all that has come since the last call."""
        asked = []
        for process in self._processes.values():
            if process.outbox and process.outbox.empty() and (process.reserving or not only_reserving):
                process.answered.clear()
                process.outbox.put_nowait(_POLL)
                asked.append(process)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_all_answered(asked), POLL_WAIT_SECONDS)
        events, self._events = self._events, []
        return events

    def warn(self, risks: Mapping[str, Risk]) -> None:
        """Tells each rank whose risk has changed. One that is not listed has none."""
        for process in self._processes.values():
            risk = risks.get(process.id, _NO_RISK)
            if process.outbox and not process.outbox.full() and risk.id != process.risk_id:
                process.outbox.put_nowait(AgentMessage(risk=risk))
                process.risk_id = risk.id

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _watch(self, requests: AsyncIterator[bytes], context: Any) -> None:
        peer = peers.identify(context)
        outbox: asyncio.Queue[AgentMessage] = asyncio.Queue(OUTBOX_LIMIT)
        writer = asyncio.create_task(_write_all(outbox, context))
        process = last_ack = None
        try:
            async for data in requests:
                message = RankMessage.FromString(data)
                check(message, first=process is None)
                process = process or self._admit(message.identity.process_id, peer, outbox)
                await self._take(process, message)
                if message.ack_id:
                    last_ack = self._spawn(self._acknowledge(outbox, message.ack_id, self._next_cycle_ended))
            if last_ack is not None:  # a client that has finished writing may still be reading
                await last_ack
        except (DecodeError, RefusedError) as error:
            reason = str(error) if isinstance(error, RefusedError) else "a message is not a RankMessage"
            log.warning("refused the stream of PID %s: %s", peer.pid or "unknown", reason)
            with contextlib.suppress(asyncio.QueueFull):
                outbox.put_nowait(AgentMessage(refusal=reason))
            context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
            context.set_details(reason)
        finally:
            if process is not None and process.outbox is outbox:
                process.outbox = None
                process.answered.set()
                process.stream_changed.set()
            try:
                await asyncio.wait_for(outbox.join(), LAST_WORDS_SECONDS)
            except asyncio.TimeoutError:
                log.debug("PID %s did not take its last messages", peer.pid)
            finally:
                writer.cancel()

    def _admit(self, claimed_id: str, peer: Peer, outbox: asyncio.Queue[AgentMessage]) -> _Process:
        # The kernel's part of the id keeps one process from speaking for another.
        process_id = f"{peer.uid if peer.HasField('uid') else 'x'}-{peer.pid}-{claimed_id}"
        process = self._processes.get(process_id)
        if process is None:
            process = self._processes[process_id] = _Process(process_id, peer)
            self._spawn(self._follow(process))
        process.outbox, process.risk_id = outbox, None
        process.stream_changed.set()
        return process

    async def _take(self, process: _Process, message: RankMessage) -> None:
        kind = message.WhichOneof("kind")
        if kind is not None:  # otherwise it is something that only a newer probe sends
            peer = process.peer if kind == "identity" else None
            self._events.append(RankEvent(process_id=process.id, peer=peer, message=message))
        if kind == "sample":
            reserved = [(card.reserved_bytes, card.reserved_turnover_bytes) for card in message.sample.allocators]
            process.reserving, process.reserved = reserved != process.reserved, reserved
            process.answered.set()
        process.said_goodbye |= kind == "goodbye"
        process.messages_this_cycle += 1
        if process.messages_this_cycle > MESSAGES_PER_CYCLE:
            await self._next_cycle_ended.wait()
        if kind in ("oom", "goodbye"):
            self.urgent.set()

    async def _acknowledge(self, outbox: asyncio.Queue[AgentMessage], ack_id: int, read: asyncio.Event) -> None:
        # The job stands still until it is acknowledged, so NVML gets to see the card exactly as the rank did.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(read.wait(), ACK_HOLD_SECONDS)
        with contextlib.suppress(asyncio.QueueFull):  # it has stopped reading
            outbox.put_nowait(AgentMessage(ack_id=ack_id))

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow(self, process: _Process) -> None:
        """Reports the process gone. Its stream is not enough: children of a killed rank can hold the socket open."""
        abandoned = asyncio.create_task(_abandoned(process))
        exited = asyncio.create_task(exit_of(process.peer.pid)) if process.peer.pid else None
        try:
            await asyncio.wait([task for task in (abandoned, exited) if task], return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(_stream_closed(process), LAST_WORDS_SECONDS)
            status = exited.result() if exited and exited.done() else None
        finally:
            abandoned.cancel()
            if exited:
                exited.cancel()
        del self._processes[process.id]
        self._events.append(RankEvent(process_id=process.id, departure=Departure(exit_status=status)))
        self.urgent.set()


async def _write_all(outbox: asyncio.Queue[AgentMessage], context: Any) -> None:
    while True:
        message = await outbox.get()
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the reader sees the stream end
            await context.write(message)
        outbox.task_done()


async def _all_answered(processes: list[_Process]) -> None:
    for process in processes:
        await process.answered.wait()


async def _stream_closed(process: _Process) -> None:
    while process.outbox is not None:
        process.stream_changed.clear()
        await process.stream_changed.wait()


async def _abandoned(process: _Process) -> None:
    """Returns once the stream has closed and no other has taken its place."""
    while True:
        await _stream_closed(process)
        if process.said_goodbye and not process.peer.pid:
            return
        process.stream_changed.clear()
        try:
            await asyncio.wait_for(process.stream_changed.wait(), RECONNECT_SECONDS)
        except asyncio.TimeoutError:
            return
