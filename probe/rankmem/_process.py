"""What kind of process this is, and how it ends."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

from rankmem._containment import contained

_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "torch._inductor.compile_worker.__main__")
_LAUNCHER_SCRIPTS = ("torchrun", "accelerate", "deepspeed")
_LONGEST_CHAIN = 16


def _current() -> Any:
    module = sys.modules.get("multiprocessing.process")
    return module.current_process() if module else None


def _target_name() -> str:
    target = getattr(_current(), "_target", None)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _main_module() -> str:
    return str(getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", ""))


def is_still_unpickling() -> bool:
    """A spawned child runs the job's code before it learns what it is for."""
    return bool(getattr(_current(), "_inheriting", False))


def is_helper() -> bool:
    """Launchers and DataLoader workers are not ranks, even if they touch CUDA."""
    if _target_name() == "torch.utils.data._utils.worker._worker_loop":
        return True
    return parent_pid() is None and (_main_module() in _LAUNCHER_MODULES or program() in _LAUNCHER_SCRIPTS)


def parent_pid() -> int | None:
    """The parent's PID, in a child of multiprocessing."""
    return getattr(_current(), "_parent_pid", None)


def spawn_index() -> int | None:
    return int(_current()._args[1]) if _target_name() == "torch.multiprocessing.spawn._wrap" else None


def written_bytes() -> int | None:
    try:
        with open("/proc/self/io", "rb", buffering=0) as counters:
            return int(counters.read().split()[3])  # wchar
    except OSError:
        return None


def program() -> str:
    first: str = (getattr(sys, "argv", None) or [""])[0]
    name = os.path.basename(first)
    if name == "__main__.py":
        return os.path.basename(os.path.dirname(first))
    return "python" if name in ("", "-c", "-m", "-") else name


def uncaught_exceptions() -> list[BaseException]:
    """The exception that reached the top of the process, if one did, and those that led to it."""
    return _chain(getattr(sys, "last_value", None))


def ending_exceptions() -> list[BaseException]:
    """The same at exit, when in a child of multiprocessing the exception is still on its way up."""
    in_flight = sys.exc_info()[1]
    is_success = in_flight is None or (isinstance(in_flight, SystemExit) and not in_flight.code)
    return uncaught_exceptions() if is_success else _chain(in_flight)


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while isinstance(error, BaseException) and len(chain) < _LONGEST_CHAIN:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


class ExitWatch:
    """Tells the exit status, which Python keeps from exit handlers, as far as it can be told."""

    def __init__(self) -> None:
        self._requested: int | None = None
        self._watching = False

    def watch_sys_exit(self) -> None:
        """Only an OOM's outcome depends on the status, so sys.exit is left alone until there has been one."""
        if self._watching:
            return
        self._watching = True
        original = sys.exit

        def exit(status: Any = None) -> Any:
            if threading.current_thread() is threading.main_thread():  # on another, it ends only that thread
                self._requested = status if isinstance(status, int) else int(status is not None)
            original(status)

        sys.exit = exit

    def status(self) -> int | None:
        if self._requested is not None:
            return self._requested & 0xFF
        # A child of multiprocessing runs its finalizers while the exception is still on its way up.
        in_flight = sys.exc_info()[1]
        if isinstance(in_flight, SystemExit):
            return int(bool(in_flight.code))
        return 1 if in_flight is not None or uncaught_exceptions() else None


def at_multiprocessing_exit(callback: Any) -> None:
    """A forked child of multiprocessing skips atexit, but runs these."""
    if parent_pid() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, contained(callback), exitpriority=-1000)
