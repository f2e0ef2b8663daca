"""A simulated GPU host to measure on, and the kernel's figures for its processes."""

import compileall
import contextlib
import ctypes
import time
from collections.abc import Iterator

import psutil

from benchmarks import ROOT
from support.host import PACKAGE_FOLDERS, Host

MIB = 1 << 20


@contextlib.contextmanager
def simulated_host(mib: int = 40960) -> Iterator[Host]:
    """Eight simulated GPUs. The code has its bytecode, as it does once installed."""
    for folder in PACKAGE_FOLDERS:
        compileall.compile_dir(ROOT / folder, quiet=2)
    with contextlib.closing(Host("benchmark", real_gpu=False, mib=mib)) as host:
        yield host


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Of a process and its live children, to the nanosecond: /proc counts in hundredths of a second."""
    total, clock = 0.0, ctypes.c_int()
    for process in family(pid):
        if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
            total += time.clock_gettime(clock.value)
    return total


def memory_bytes(pid: int, kind: str) -> int:
    """The `pss` or `rss` of a process and its children."""
    return sum(getattr(process.memory_full_info(), kind) for process in family(pid))
