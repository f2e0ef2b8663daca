"""Ends in the way that its argument names. Its parent collects it at once, so the kernel keeps no status to read."""

import concurrent.futures
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
if __name__ == "__main__" and os.fork():
    try:
        os.wait()
    except ChildProcessError:
        sys.exit()
signal.signal(signal.SIGCHLD, signal.SIG_DFL)

import rankmem  # noqa: E402
from rankmem import _reporter  # noqa: E402

_reporter.ACK_WAIT_SECONDS = 60  # however slow the machine is
rankmem.attach()

CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def overflow():
    import torch

    torch.allocate(2 * torch.TOTAL_BYTES, torch.TOTAL_BYTES)


def library_fails():
    __import__("torch")
    raise RuntimeError(CUBLAS)


def handling(fail, then=lambda: None):
    try:
        fail()
    except RuntimeError:
        then()


def system_exit(status):
    raise SystemExit(status)


def stopped():
    time.sleep(3)
    os.kill(os.getpid(), signal.SIGTERM)


def in_child(method, fail):
    child = multiprocessing.get_context(method).Process(target=fail)
    child.start()
    child.join()


def in_pool(fail):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(fail).exception()


def after_a_console():
    sys.ps1 = ">>> "
    overflow()


ENDINGS = {
    "in a pool's worker": lambda: in_pool(library_fails),
    "uncaught, after a console": after_a_console,
    "returns": lambda: handling(overflow),
    "uncaught": overflow,
    "exit 0 in handler": lambda: handling(overflow, lambda: sys.exit(0)),
    "exit 1 in handler": lambda: handling(overflow, lambda: sys.exit(1)),
    "builtin exit 2 in handler": lambda: handling(overflow, lambda: exit(2)),
    "os._exit 0 in handler": lambda: handling(overflow, lambda: os._exit(0)),
    "os._exit 1 in handler": lambda: handling(overflow, lambda: os._exit(1)),
    "SystemExit in handler": lambda: handling(overflow, lambda: system_exit(1)),
    "SystemExit after handler": lambda: (handling(overflow), system_exit(1)),
    "SystemExit with no OOM": lambda: (__import__("torch"), system_exit(1)),
    "exit that is caught": lambda: (handling(overflow), exit_and_go_on()),
    "stopped after handler": lambda: (handling(overflow), stopped()),
    "library, printed, exit 1": lambda: handling(library_fails, lambda: (traceback.print_exc(), sys.exit(1))),
    "library, logged, exit 1 later": lambda: (handling(library_fails, lambda: logging.exception("no")), sys.exit(1)),
    "library, logged, returns": lambda: handling(library_fails, lambda: logging.exception("no")),
    "forked child": lambda: in_child("fork", overflow),
    "forked child, library": lambda: in_child("fork", library_fails),
    "spawned child, library": lambda: in_child("spawn", library_fails),
}


def exit_and_go_on():
    try:
        sys.exit(1)
    except SystemExit:
        return


if __name__ == "__main__":
    ENDINGS[sys.argv[1]]()
