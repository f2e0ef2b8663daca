"""The rank's last moments, on the job's thread: it works out the exit status and says goodbye."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from rankmem import _allocator, _exit, _process, _wire
from rankmem._containment import contained

if TYPE_CHECKING:
    from rankmem._rank import Rank


class Ending:
    def __init__(self, rank: Rank) -> None:
        self.has_begun = False
        self._rank, self._ooms = rank, rank.failures.ooms
        self._asked_status: int | None = None

    def exit_called(self, code: Any = None) -> None:
        if threading.current_thread() is not threading.main_thread():  # on another, it ends only that thread
            return
        self._asked_status, in_hand = _exit.status_for(code), sys.exc_info()[1]
        if self._rank.is_reported() and self._asked_status and in_hand is not None:
            self._ooms.ends_in(in_hand, self._asked_status)

    def exiting_at_once(self, status: int) -> None:
        self._leave(status & 0xFF, in_hand=sys.exc_info()[1] if status else None)

    def interpreter_exiting(self) -> None:
        error, allocators = _exit.last_printed(), self._rank.allocators
        if allocators is not None and self._rank.is_reported():  # not for os._exit, which a watchdog calls in a hang
            contained(_allocator.HOOK, allocators.read_at_exit)()
        if self._rank.shared.main_frame.take_has_returned():
            self._leave(0)
        elif error is not None and _exit.has_reached_the_top(error):
            self._leave(None if isinstance(error, KeyboardInterrupt) else 1, of_an_error=True)
        elif self._asked_status is not None or _process.parent_pid() is None:  # a forked child goes on to os._exit
            self._leave(self._asked_status)

    def _leave(self, status: int | None, *, in_hand: BaseException | None = None, of_an_error: bool = False) -> None:
        reporter = self._rank.reporter
        if reporter is None or not self._rank.is_reported():
            return
        self.has_begun, last_oom = True, None
        try:
            if in_hand is not None:
                self._ooms.ends_in(in_hand, status)
            last_oom = self._ooms.exited(status, of_an_error=of_an_error)
        finally:
            goodbye = _wire.goodbye(status)
            reporter.deliver(goodbye)
            reporter.stop()
            if last_oom is not None:
                reporter.leave_last_words(_wire.oom(last_oom), goodbye)
