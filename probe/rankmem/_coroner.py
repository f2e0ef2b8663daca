"""Adds to an OOM what only the process itself can know. Each finding may fail without costing the others."""

from __future__ import annotations

import os
import time
from typing import Any, Callable, TypeVar

from rankmem import _census, _site, _snapshot
from rankmem._census import Census
from rankmem._containment import contained
from rankmem._steps import StepCounter
from rankmem._wire import Oom

REST_SECONDS = 60.0  # between two searches of the heap, for a job that catches one OOM after another,
REST_PER_SECOND_SPENT = 1000  # or longer, so that they never take more than 0.1% of its time

Result = TypeVar("Result")


class Coroner:
    def __init__(self, torch: Any, steps: StepCounter, process_name: str) -> None:
        self._torch = torch
        self._process_name = process_name
        self._steps = steps
        self._rested_at = 0.0

    def census_in_health(self) -> Census | None:
        return _attempt(lambda: _census.take(self._torch, self._steps.count, with_piles=False))

    def locate(self, oom: Oom) -> Oom:
        """From inside the allocation that failed."""
        return _attempt(lambda: self._locate(oom)) or oom

    def locate_error(self, oom: Oom, error: BaseException) -> Oom:
        calls = _site.stack_of_error(error.__traceback__)
        return oom._replace(phase=_site.phase(calls, records_graph=None, has_graph=None), line=self._line(calls))

    def examine(self, oom: Oom, *, last_chance: bool = False) -> Oom:
        """On a thread of the job's, and only there."""
        if time.monotonic() < self._rested_at and not last_chance:
            return oom
        began, torch, reading = time.thread_time(), self._torch, oom.reading
        self._rested_at = time.monotonic() + REST_SECONDS  # now, in case another thread fails meanwhile
        oom = oom._replace(census=_attempt(lambda: _census.take(torch, oom.steps, with_piles=True)))
        if reading is not None and not last_chance:  # by then the stack has unwound, and freed blocks
            oom = oom._replace(largest_free_bytes=_attempt(lambda: _snapshot.largest_free_bytes(torch, reading.device)))
        oom = oom._replace(snapshot=_attempt(lambda: _snapshot.write_if_asked(torch, self._process_name)) or "")
        self._rested_at += max(0.0, (time.thread_time() - began) * REST_PER_SECOND_SPENT - REST_SECONDS)
        return oom

    def _locate(self, oom: Oom) -> Oom:
        torch = self._torch
        in_backward = torch._C._current_graph_task_id() != -1
        calls = _site.stack_of_job(in_backward)
        phase = _site.phase(calls, records_graph=torch.is_grad_enabled(), has_graph=self._steps.has_graph())
        return oom._replace(phase="backward" if in_backward else phase, line=self._line(calls))

    def _line(self, calls: list[_site.Call]) -> _site.Call | None:
        return _site.users_line(calls, os.path.dirname(self._torch.__file__))


def _attempt(finding: Callable[[], Result]) -> Result | None:
    return contained(finding)()
