"""What kind of process this is."""

from __future__ import annotations

import os
import sys
from typing import Any

_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "torch._inductor.compile_worker.__main__")
_LAUNCHER_SCRIPTS = ("torchrun", "accelerate", "deepspeed")


def _current() -> Any:
    module = sys.modules.get("multiprocessing.process")
    return module.current_process() if module else None


def _target_name() -> str:
    target = getattr(_current(), "_target", None)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _main_module() -> str:
    return str(getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", ""))


def is_still_unpickling() -> bool:
    """A spawned child imports the job's code before it knows its target, which may be a DataLoader worker."""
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
