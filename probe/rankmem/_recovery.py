"""Decides whether an OOM was caught or fatal, by what the process does next. A state machine with no I/O."""

from __future__ import annotations

import signal
from typing import NamedTuple

PENDING, HANDLED, PASSED_ON, WENT_ON, FATAL = "pending", "handled", "passed on", "went on", "fatal"

STUCK_SECONDS = 30.0
HANDLED_SECONDS = 1.0  # an exception can be between two handlers for a moment
FALLBACK_SECONDS = 5.0  # work that lasts this long is a fallback, and not a clean-up
SURVIVED_SECONDS = 300.0
WORK_BYTES, WORK_ALLOCATIONS = 1 << 20, 32  # more than it takes to tell the other ranks of the failure
BUSY_SHARE = 0.5  # of a core
_STOPPED_FROM_OUTSIDE = [128 + each for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)]


class Progress(NamedTuple):
    """Counters that only rise."""

    seconds: float
    cpu_seconds: float
    steps: int
    replays: int
    allocated_bytes: int
    allocations: int

    def shows_work_since(self, earlier: Progress) -> bool:
        return (
            self.steps > earlier.steps
            or self.replays > earlier.replays
            or self.allocated_bytes - earlier.allocated_bytes >= WORK_BYTES
            or self.allocations - earlier.allocations >= WORK_ALLOCATIONS
        )


class Recovery:
    def __init__(self, at_failure: Progress) -> None:
        self.state = PENDING
        self._at_failure = self._last_work = at_failure
        self._first_work: Progress | None = None
        self._is_dying = False

    def is_idle(self, now: Progress) -> bool:
        return now.seconds - self._last_work.seconds >= STUCK_SECONDS and not now.shows_work_since(self._last_work)

    def looked(self, now: Progress, *, in_handler: bool, has_peers: bool, is_debugged: bool, is_awaited: bool) -> None:
        """`is_awaited`: the rank waits in a collective, and its peers cannot go on without the work that failed."""
        if now.shows_work_since(self._last_work):
            self._first_work, self._last_work = self._first_work or now, now
        has_stepped, age_seconds = now.steps > self._at_failure.steps, now.seconds - self._at_failure.seconds
        has_left = not in_handler and age_seconds >= HANDLED_SECONDS
        is_waiting = self.is_idle(now) and not is_debugged
        if has_stepped:
            self.state = WENT_ON
        elif self._is_dying:
            return
        elif is_waiting and in_handler and has_peers:  # also after a long checkpoint
            self.state = FATAL
        elif self.state == WENT_ON or self._keeps_working(has_left):
            self.state = WENT_ON
        elif is_waiting and (not self._is_busy(now) if in_handler else is_awaited):
            self.state = FATAL
        elif has_left and self.state in (PENDING, HANDLED):
            self.state = WENT_ON if age_seconds >= SURVIVED_SECONDS else HANDLED

    def passed_on(self) -> None:
        """A pool's worker sends the error to its parent. Its own exit does not show whether the parent survived."""
        if self.state != WENT_ON:
            self.state = PASSED_ON

    def survived(self) -> None:
        self.state = WENT_ON

    def failed_again(self) -> None:
        if not self._is_dying:
            self.state = WENT_ON

    def ended_process(self) -> None:
        """The OOM itself is uncaught."""
        self.state, self._is_dying = FATAL, True

    def led_to_error(self) -> None:
        """Another error, raised while the OOM was being handled, is uncaught."""
        if self.state != WENT_ON:
            self.ended_process()

    def gave_up(self, now: Progress, status: int | None) -> None:
        """The OOM's handler exits, perhaps after saving a checkpoint. So only steps count as a recovery here."""
        was_stopped = self.state == WENT_ON and status in _STOPPED_FROM_OUTSIDE
        if status != 0 and not was_stopped and now.steps == self._at_failure.steps:
            self.ended_process()

    def exited(self, now: Progress, status: int | None, *, of_another_error: bool) -> None:
        """With an unknown status and no work since the OOM, the state stays open and the agent decides."""
        has_worked = now.shows_work_since(self._at_failure)
        if self._is_dying or self.state == WENT_ON or (self.state == PASSED_ON and not has_worked):
            return
        lived_on = self.state == HANDLED and now.seconds - self._at_failure.seconds >= FALLBACK_SECONDS
        was_stopped = self.state == HANDLED and status in _STOPPED_FROM_OUTSIDE
        if status == 0 or was_stopped or (lived_on and of_another_error) or (has_worked and self.state != FATAL):
            self.state = WENT_ON
        elif status is not None:
            self.state = FATAL

    def _keeps_working(self, has_left_handler: bool) -> bool:
        first, last = self._first_work, self._last_work
        return first is not None and (has_left_handler or last.seconds - first.seconds >= FALLBACK_SECONDS)

    def _is_busy(self, now: Progress) -> bool:
        """Whether it uses the CPU, as a fallback does. With peers this says nothing, since a collective spins."""
        return now.cpu_seconds - self._last_work.cpu_seconds >= BUSY_SHARE * (now.seconds - self._last_work.seconds)
