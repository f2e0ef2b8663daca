"""Reads the GPUs through a child process (nvml_reader.py), which is killed if the driver blocks it."""

import asyncio
import contextlib
import copy
import os
import signal
import sys
import time

from google.protobuf.message import DecodeError

from rankmem_client.waiting import at_most
from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.machine_pb2 import Cards

READ_WAIT_SECONDS = 0.5
LONGEST_READ_WAIT_SECONDS = 4.0
STUCK_SECONDS = 10.0  # NVML is reported stuck after this long with no timely answer
ABANDON_SECONDS = 60.0  # a child that takes longer over one answer is killed
PAUSE_SECONDS = 20.0  # how long `pause` waits for the child to exit
_RESTART_SECONDS = {machine_pb2.NVML_STATE_FAILED: 5.0, machine_pb2.NVML_STATE_ABSENT: 60.0}
_POLL_SECONDS = 0.05

_STARTING = Cards(state=machine_pb2.NVML_STATE_STARTING)
_DIED = Cards(state=machine_pb2.NVML_STATE_FAILED, error="the process that reads NVML died")


class GpuSource:
    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None
        self._reading: asyncio.Task[Cards] | None = None
        self._asked_at = self._restart_at = 0.0
        self._took_seconds = LONGEST_READ_WAIT_SECONDS  # wait longest for the first answer: a short job gets no other
        self._waiting_since: float | None = None
        self._latest = _STARTING
        self._paused = False

    async def read(self, *, afresh: bool = False) -> Cards | None:
        """None when NVML is only slow. A late answer is dropped, since it no longer matches the ranks' samples."""
        if self._reading is not None and self._reading.done():
            self._accept(self._reading.result())
        if self._reading is None and not self._paused and time.monotonic() >= self._restart_at:
            self._asked_at = time.monotonic()
            self._waiting_since = self._waiting_since or self._asked_at
            self._reading = asyncio.create_task(self._ask(afresh))
            # A driver that is always slow is waited for, or none of its answers would ever count.
            timeout_seconds = min(max(READ_WAIT_SECONDS, 2 * self._took_seconds), LONGEST_READ_WAIT_SECONDS)
            await asyncio.wait([self._reading], timeout=timeout_seconds)
            if self._reading is not None and self._reading.done() and not self._paused:
                self._waiting_since = None
                return self._accept(self._reading.result())
        if self._reading is not None and time.monotonic() - self._asked_at > ABANDON_SECONDS:
            self._kill()  # no new child starts until this one has gone, or blocked ones would pile up
        gpus = self.summary()
        return None if gpus.state == machine_pb2.NVML_STATE_OK else gpus

    def summary(self) -> Cards:
        """How NVML is doing, and the GPUs as last read, with no holders."""
        if self._paused:
            return Cards(state=machine_pb2.NVML_STATE_PAUSED, error="paused until `rankmem resume`")
        if self._reading is not None and time.monotonic() - (self._waiting_since or self._asked_at) > STUCK_SECONDS:
            return Cards(state=machine_pb2.NVML_STATE_STUCK, error="a call into the driver has not returned")
        gpus = copy.deepcopy(self._latest)
        for gpu in gpus.cards:
            gpu.ClearField("holders")
        return gpus

    async def pause(self) -> bool:
        """Ends the child and starts no other. Returns whether it has exited, and so released the GPUs."""
        self._paused = True
        deadline = time.monotonic() + PAUSE_SECONDS
        while self._paused and self._has_child() and time.monotonic() < deadline:
            self._kill()
            await asyncio.sleep(_POLL_SECONDS)
        return not self._has_child()

    async def resume(self) -> None:
        """Returns once NVML has been read again, or has failed."""
        if self._paused:
            self._paused, self._restart_at, self._waiting_since, self._latest = False, 0.0, None, _STARTING
            if self._reading is not None and self._reading.done():
                self._reading = None  # from before the pause
        while self.summary().state == machine_pb2.NVML_STATE_STARTING:
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()
        self._kill()
        if self._child is not None:
            await at_most(1, self._child.communicate())

    def _has_child(self) -> bool:
        starting = self._reading is not None and not self._reading.done()
        return starting or (self._child is not None and self._child.returncode is None)

    def _accept(self, gpus: Cards) -> Cards:
        self._reading, self._latest = None, gpus
        if gpus.state != machine_pb2.NVML_STATE_OK:
            self._waiting_since = None
            self._restart_at = time.monotonic() + _RESTART_SECONDS.get(gpus.state, 0)
        return gpus

    async def _ask(self, afresh: bool) -> Cards:
        try:
            if self._child is None or self._child.returncode is not None:
                self._child = await _start_child()
            assert self._child.stdin and self._child.stdout
            self._child.stdin.write(b"!" if afresh else b"?")
            length = int.from_bytes(await self._child.stdout.readexactly(4), "big")
            gpus = Cards.FromString(await self._child.stdout.readexactly(length))
            self._took_seconds = time.monotonic() - self._asked_at
        except (OSError, asyncio.IncompleteReadError, DecodeError):
            gpus = _STARTING if self._paused else _DIED
        if gpus.state != machine_pb2.NVML_STATE_OK and self._child is not None:
            self._kill()
            await self._child.communicate()
            self._child = None
        return gpus

    def _kill(self) -> None:
        if self._child is not None and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child.pid, signal.SIGKILL)  # Process.kill() would reap it behind asyncio's back


async def _start_child() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "rankmem_agent.gpu.nvml_reader",
        cwd="/",  # -m would import from the working folder first
        # The child gets our sys.path. The PYTHONPATH that we inherited may be a job's, and would shadow our modules.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,  # out of reach of the terminal's Ctrl-C; it ends when its input does
    )
