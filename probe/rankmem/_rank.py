"""This process as a rank: what the hooks have learned, and what the probe's thread reports of it."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Any

from rankmem import _errors, _identity, _process, _topology, _wire
from rankmem._allocator import Allocators
from rankmem._coroner import Coroner
from rankmem._reporter import Reporter
from rankmem._steps import StepCounter

CENSUS_AFTER_STEPS = 2  # by then every optimizer has its state, also one that steps in parts
STEP_READ_SECONDS = 0.1  # a reading costs about 60 µs, so fast steps are not all read


class Rank:
    def __init__(self, torch: Any, steps: StepCounter) -> None:
        self._torch = torch
        self._pid = os.getpid()
        self._id = os.urandom(8).hex()
        self._steps = steps
        self._coroner = Coroner(torch, self._steps, f"{socket.gethostname()}-{self._pid}")
        self._exit = _process.ExitWatch()
        self._starting = threading.Lock()
        self._reporter: Reporter | None = None
        self._allocators: Allocators | None = None
        self._group: tuple[int, int] | None = None
        self._next_step_read = 0.0
        self._last_seen = 0.0, 0  # when a step was last more than counted, and which
        self._has_tried_census = False
        self._census: bytes | None = None
        self._oom_count = self._sampled_steps = 0
        self._last_oom: _wire.Oom | None = None
        self._uncaught_id: int | None = None  # of the last exception that was looked at, which must not be kept
        self._gone = False

    # On the job's threads.

    def cuda_initialised(self) -> None:
        try:
            self._allocators = Allocators(self._torch)  # raises under a pluggable allocator; NVML still sees the rank
        finally:
            self._steps.only_counts = False
            self._start()

    def group_joined(self, rank: int, size: int) -> None:
        self._group = rank, size
        self._start()

    def fraction_set(self, fraction: float, device: int) -> None:
        if self._allocators is not None:
            self._allocators.fractions[device] = fraction

    def optimizer_stepped(self) -> None:
        """Steps too fast for all to be read are then only counted, until the probe's thread next looks."""
        now, steps = time.monotonic(), self._steps.count
        (seen_at, seen_steps), self._last_seen = self._last_seen, (now, steps)
        is_warm = steps >= CENSUS_AFTER_STEPS
        self._steps.only_counts = is_warm and now - seen_at < STEP_READ_SECONDS * (steps - seen_steps)
        if now >= self._next_step_read:
            self._next_step_read = now + STEP_READ_SECONDS
            self._start()
            if self._allocators is not None:
                self._allocators.read_from_job(at_step_end=True)
        if is_warm and not self._has_tried_census and self._allocators is not None:
            self._take_census()

    def out_of_memory(self, device: int, requested_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        if self._allocators is None or self._reporter is None:
            return
        self._oom_count += 1
        total_bytes = self._allocators.totals_bytes[device]
        oom = _wire.Oom(
            id=f"{self._id}-{self._oom_count}",
            at=time.time(),
            steps=self._steps.count,
            requested_bytes=requested_bytes,
            free_bytes=free_bytes,
            total_bytes=total_bytes,
            cap_bytes=limit_bytes if limit_bytes < total_bytes else None,
            reading=self._allocators.read(device),
        )
        self._last_oom = self._coroner.examine(self._coroner.locate(oom))
        self._exit.watch_sys_exit()
        self._reporter.deliver(_wire.oom(self._last_oom))

    def exiting(self) -> None:
        if self._reporter is None or self._gone or os.getpid() != self._pid:
            return
        self._gone = True
        try:
            with contextlib.suppress(Exception):  # after a CUDA error, other backends raise
                if self._allocators is not None:
                    self._allocators.read_from_job(at_step_end=False)
            self._report_escape(_process.ending_exceptions())
            self._examine_escape()
        finally:
            goodbye = _wire.goodbye(self._exit.status())
            self._reporter.deliver(goodbye)
            self._reporter.stop()
            if self._last_oom is not None:
                with contextlib.suppress(Exception):
                    self._reporter.leave_last_words(_wire.oom(self._last_oom), goodbye)

    def abandon(self) -> None:
        if self._reporter is not None:
            self._reporter.abandon()

    def _take_census(self) -> None:
        self._has_tried_census = True
        census = self._coroner.census_in_health()
        if census is not None and self._reporter is not None:
            self._census = _wire.census(census)
            self._reporter.post(self._census)

    def _examine_escape(self) -> None:
        """An OOM that went without a census gets one now, while its traceback still holds the job's tensors."""
        oom = self._last_oom
        if oom and oom.escaped and oom.steps == self._steps.count and not oom.census and self._reporter is not None:
            self._last_oom = self._coroner.examine(oom, last_chance=True)
            self._reporter.post(_wire.oom(self._last_oom))

    def _start(self) -> None:
        if self._reporter is None and not _process.is_helper() and self._starting.acquire(blocking=False):
            self._reporter = Reporter(self)
            _process.at_multiprocessing_exit(self.exiting)

    # On the probe's thread.

    def identity(self) -> bytes | None:
        if _process.is_still_unpickling() or _process.is_helper():
            return None
        env = os.environ
        process = _identity.Process(
            host=socket.gethostname(),
            family=str(_process.parent_pid() or self._pid),
            spawn_index=_process.spawn_index(),
            group=self._group,
        )
        return _wire.identity(
            self._id,
            _identity.resolve(env, process),
            _topology.coordinates(),
            run_id=env.get("RANKMEM_RUN_ID", ""),
            program=_process.program(),
            account=env.get("RANKMEM_ACCOUNT") or env.get("SLURM_JOB_ACCOUNT", ""),
            namespace=env.get("RANKMEM_NAMESPACE") or env.get("POD_NAMESPACE", ""),
            cards_hidden=_identity.cards_hidden(env),
            visible_devices=_identity.visible_devices(env),
        )

    def look(self) -> None:
        self._steps.only_counts = False
        if self._allocators is not None:
            self._allocators.fold(look_for_new_cards=False)
        self._report_escape(_process.uncaught_exceptions())

    def sample(self) -> bytes:
        allocators = self._allocators
        if allocators is None:
            return _wire.sample(self._steps.count, None)
        allocators.fold(look_for_new_cards=True)
        steps = self._steps.count
        paused, self._sampled_steps = steps == self._sampled_steps, steps
        message = _wire.sample(steps, allocators, _process.written_bytes() if paused else None)
        for window in allocators.windows.values():
            window.restart()
        self._next_step_read = 0.0  # a sample with no step's end is taken for a pause
        self._steps.only_counts = False
        return message

    def reconnected(self) -> None:
        # A restarted agent has forgotten the census, and an OOM whose outcome was still open.
        oom, reporter = self._last_oom, self._reporter
        if reporter is not None and self._census is not None:
            reporter.post(self._census)
        if reporter is not None and oom is not None and oom.steps == self._steps.count:
            reporter.post(_wire.oom(oom))

    # On either.

    def _report_escape(self, chain: list[BaseException]) -> None:
        """Python notes an uncaught exception in sys.last_value, so the job's excepthook is left alone."""
        if not chain or id(chain[0]) == self._uncaught_id or self._reporter is None:
            return
        failure, oom = _errors.find(chain), self._last_oom
        if failure is not None:
            was_observed = failure.source == _errors.ALLOCATOR and oom is not None and oom.steps == self._steps.count
            self._last_oom = oom._replace(escaped=True) if oom and was_observed else self._unobserved(failure)
            self._reporter.post(_wire.oom(self._last_oom))
        self._uncaught_id = id(chain[0])

    def _unobserved(self, failure: _errors.Failure) -> _wire.Oom:
        uuids: list[str] = []
        if self._allocators is not None and failure.source not in _errors.HOST_SOURCES:
            # With no card in use, it is the context itself that did not fit.
            uuids = [self._allocators.uuids[device] for device in list(self._allocators.windows)]
            uuids = uuids or self._allocators.uuids
        oom = _wire.Oom(
            id=f"{self._id}-{self._oom_count}-{id(failure.error):x}",  # the same, if both threads get here
            at=time.time(),
            steps=self._steps.count,
            requested_bytes=failure.requested_bytes,
            escaped=True,
            source=failure.source,
            gpu_uuids=tuple(uuids),
        )
        return self._coroner.locate_error(oom, failure.error)
