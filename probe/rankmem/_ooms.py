"""Follows each failed allocation until it is known what came of it.

Inside the allocation it only takes notes: the job may well survive, and must not wait. The probe's thread does the
rest, or the job's own as it dies.
"""

from __future__ import annotations

import itertools
import re
import sys
import threading
import time
import weakref
from collections import deque
from typing import Any, Callable, Protocol, Tuple

from rankmem import _errors, _exit, _faults, _site, _stacks
from rankmem._recovery import FATAL, WENT_ON, Progress, Recovery
from rankmem._site import Site
from rankmem._wire import Oom

HOOK = "oom"
LISTED_AT_ONCE, LISTED_PER_SECOND = 64, 1.0  # of caught OOMs; the rest are only counted
EXAMINATION_SECONDS = 5.0  # for which a dying job waits for the probe's thread to finish one
_DEBUGGING = re.compile(r"/(?:pdb|code|IPython/terminal/embed|pydevd)\.py:")
_BARRIER = re.compile(r"/torch/distributed/distributed_c10d\.py:(?:(?:monitored_)?barrier|destroy_process_group)$")
_COLLECTIVE = re.compile(r"/torch/(?:distributed/|nn/parallel/|autograd/|cuda/\w+\.py:synchronize$)")
_POOL_WORKER = re.compile(r"/concurrent/futures/process\.py:_process_worker$|/multiprocessing/pool\.py:worker$")

Fingerprint = Tuple[int, int, int]


class Subject(Protocol):
    """The rank whose OOMs they are."""

    def progress(self) -> Progress: ...

    def has_peers(self) -> bool: ...

    def trains(self) -> bool: ...

    def figures_in(self, found: _errors.Failure) -> dict[str, Any]: ...

    def examine(self, oom: Oom) -> Oom: ...

    def tell(self, oom: Oom) -> None: ...


class _Case:
    def __init__(self, number: int, oom: Oom, progress: Progress, site: Site) -> None:
        self.number, self.oom, self.site = number, oom, site
        self.recovery = Recovery(progress)
        self.exception: Callable[[], BaseException | None] = lambda: None  # a weak reference, once there is one
        self.error_id: int | None = None  # of that exception, while it lives
        self.fingerprint: Fingerprint | None = None  # for a built-in exception, which can have no weak reference
        self.told: str | None = None
        self.outlived_program = self.ended_thread = False

    def is_among(self, errors: list[BaseException]) -> bool:
        own = self.exception()
        return any(error is own or _fingerprint(error) == self.fingerprint for error in errors)


class OomWatch:
    def __init__(self, subject: Subject, process_id: str) -> None:
        self.has_observer = False
        self._subject, self._process_id = subject, process_id
        self._numbers = itertools.count(1)
        self._untold: deque[_Case] = deque(maxlen=LISTED_AT_ONCE)  # no lock, so the job never waits for us
        self._latest: _Case | None = None
        self._told: _Case | None = None
        self._allowance, self._allowed_at = float(LISTED_AT_ONCE), 0.0
        self._known_errors: deque[Fingerprint] = deque(maxlen=LISTED_AT_ONCE)
        self._examined: dict[int, _Case | None] = {}  # by id, the other errors that are in hand
        self._printed: Fingerprint | None = None
        self._telling = threading.RLock()

    # On the job's threads, in the allocation or just after it.

    def add(self, site: Site, figures: dict[str, Any]) -> _Case:
        number, progress = next(self._numbers), self._subject.progress()
        oom = Oom(f"{self._process_id}-{number}", time.time(), progress.steps, **figures)
        case = self._latest = _Case(number, oom, progress, site)
        self._untold.append(case)
        return case

    def raised(self, error: BaseException, find_site: Callable[[], Site]) -> None:
        """As an OutOfMemoryError is made. An OOM that cuDNN catches never becomes one."""
        case = self._latest
        if not self.has_observer and (found := _errors.first_hand(error)) is not None:
            case = self.add(find_site(), self._subject.figures_in(found))
        if case is not None and not case.oom.source and case.recovery.state != WENT_ON:
            case.exception, case.error_id = weakref.ref(error, self._let_go), id(error)

    def _let_go(self, reference: weakref.ref[BaseException]) -> None:
        """If none of the program's frames is left by now, it has ended in a SystemExit that the handler raised."""
        case = self._latest
        if case is not None and case.exception is reference:
            case.error_id, case.outlived_program = None, sys._getframe().f_back is None

    # On the job's threads, as they deal with an error.

    def is_open(self) -> bool:
        return self._latest is not None and self._latest.recovery.state != WENT_ON

    def shown(self, error: BaseException) -> None:
        """The job prints or logs it. That may be all that is ever seen of a library's error."""
        if _exit.has_reached_the_top(error):
            self.ends_in(error)
        elif (case := self._case_of(error)) is not None:
            if _site.matches(_POOL_WORKER, _stacks.calls_in(error.__traceback__)[-1:]):
                case.recovery.passed_on()
            self._tell()

    def ended_thread(self, error: BaseException) -> None:
        if (case := self._case_of(error)) is not None:
            case.ended_thread = True

    def ends_in(self, error: BaseException, exit_status: int | None = None) -> None:
        """`error` has reached the top; or, with `exit_status`, the job exits while it handles it."""
        case = self._case_of(error, is_final=True)
        if case is None:
            return
        if _errors.find(_exit.chain(error, only_causes=True)) is None:
            case.recovery.led_to_error()
        elif exit_status is None:
            case.recovery.ended_process()
        else:
            case.recovery.gave_up(self._subject.progress(), exit_status)
        self._tell()

    def exited(self, status: int | None, *, of_an_error: bool) -> Oom | None:
        """Returns the last OOM."""
        self._look_at_last_printed()
        case = self._latest
        if case is None:
            return None
        now = self._subject.progress()
        if case.outlived_program:
            case.recovery.gave_up(now, status)
        case.recovery.exited(now, status, of_another_error=of_an_error)
        self._tell()
        return case.oom

    # On the probe's thread.

    def look(self, *, is_idle: bool = False) -> None:
        self._look_at_last_printed()
        if is_idle or self.is_open():  # a rank that hangs after a library's error shows it nowhere else
            self._follow(is_idle)
            self._tell()

    def open_oom(self) -> Oom | None:
        told = self._told
        return told.oom if told is not None and told.told != WENT_ON else None

    def _follow(self, may_examine: bool) -> None:
        """An exception holds the tensors that a retry needs, so in a job that is at work only its id is looked at."""
        ids = _stacks.ids_of_errors_in_hand()
        if ids is not None:
            if may_examine and ids - {*self._examined, self._latest and self._latest.error_id}:
                self._examined = {id(error): self._case_of(error) for error in _stacks.errors_in_hand()}
            self._examined = {key: case for key, case in self._examined.items() if key in ids}
        case, subject = self._latest, self._subject
        if case is None:
            return
        now, has_peers = subject.progress(), subject.has_peers()
        is_idle = case.recovery.is_idle(now)
        if ids is not None:
            in_handler = case.error_id in ids or case in self._examined.values()
        else:
            in_handler = case.error_id is not None and (not is_idle or _stacks.is_being_handled(case.exception()))
        calls, trains = (_stacks.others_calls(), subject.trains()) if is_idle else ([], False)
        case.recovery.looked(
            now,
            in_handler=in_handler or (case.ended_thread and trains),
            has_peers=has_peers,
            is_debugged=_site.matches(_DEBUGGING, calls),
            is_awaited=has_peers and _site.matches(_COLLECTIVE if trains else _BARRIER, calls),
        )

    # On either.

    def _look_at_last_printed(self) -> None:
        error = _exit.last_printed()
        if error is None or _fingerprint(error) == self._printed:
            return
        if _exit.has_reached_the_top(error):
            self.ends_in(error)
        elif (case := self._case_of(error)) is not None:
            case.recovery.survived()
            self._tell()
        self._printed = _fingerprint(error)

    def _case_of(self, error: BaseException, *, is_final: bool = False) -> _Case | None:
        """The latest case if `error` comes of it, or a new one for a failure that the allocator did not report."""
        errors, case = _exit.chain(error), self._latest
        if case is not None and case.is_among(errors):
            return case
        found = _errors.find(errors)
        if found is None:
            return None
        if found.source == _errors.ALLOCATOR:  # a copy, or an earlier one
            if (
                is_final
                and case is not None
                and not case.oom.source
                and case.oom.steps == self._subject.progress().steps
            ):
                return case
            if not is_final:
                return None
        elif _fingerprint(found.error) in self._known_errors and not is_final:
            return None
        case = self.add(Site(_stacks.calls_in(found.error.__traceback__)), self._subject.figures_in(found))
        case.fingerprint = _fingerprint(found.error)
        self._known_errors.append(case.fingerprint)
        return case

    def _tell(self) -> None:
        """Sends what is new. A process that lived to fail again has caught the OOM before."""
        if not self._telling.acquire(timeout=EXAMINATION_SECONDS):
            _faults.failing(HOOK, TimeoutError())
            return
        try:
            now = time.monotonic()
            self._allowance = min(LISTED_AT_ONCE, self._allowance + (now - self._allowed_at) * LISTED_PER_SECOND)
            self._allowed_at = now
            while self._untold:
                case = self._untold.popleft()
                if self._told is not None:
                    self._told.recovery.failed_again()
                    self._send(self._told)
                if self._allowance >= 1 or not self._untold:
                    self._allowance = max(0.0, self._allowance - 1)
                    self._introduce(case)
            if self._told is not None:
                self._send(self._told)
        finally:
            self._telling.release()

    def _introduce(self, case: _Case) -> None:
        unlisted = case.number - 1 - (self._told.number if self._told else 0)
        self._told, case.oom = case, case.oom._replace(unlisted=max(0, unlisted))

    def _send(self, case: _Case) -> None:
        state = case.recovery.state
        if state == case.told:
            return
        oom, site = case.oom._replace(state=state), case.site
        # With no observer the stack is from when the exception was made, which may have been only in its handler.
        if state == FATAL and not self.has_observer and (error := case.exception()) is not None:
            site = site._replace(calls=_stacks.calls_in(error.__traceback__) + site.calls)
        if case.told is None or site is not case.site:
            oom = oom._replace(phase=site.phase(), line=site.users_line())
        case.oom, case.told = oom, state
        if state == FATAL and oom.census is None:
            case.oom = self._subject.examine(oom)
        self._subject.tell(case.oom)


def _fingerprint(error: BaseException) -> Fingerprint:
    """Its address alone would not do, since the next exception often gets the same one."""
    return id(error), id(type(error)), hash(_errors.text_of(error))
