"""Other people's processes on GPU 0. Each waits for the job to start, and stays until it is killed."""

import contextlib
import time

import torch
from common import MIB, ballast, paced, pause, run


def grow(steps: int, seconds: float, mib: int) -> None:
    while torch.cuda.device_memory_used(0) < 2048 * MIB:
        time.sleep(0.2)
    held = []
    for _ in paced(steps, seconds):
        with contextlib.suppress(torch.OutOfMemoryError):
            held.append(ballast(mib))
    pause(180)


def small() -> None:
    grow(steps=2, seconds=12, mib=300)


def growing() -> None:
    grow(steps=300, seconds=0.2, mib=106)


def growing_in_jumps() -> None:
    grow(steps=30, seconds=2, mib=1800)


if __name__ == "__main__":
    run(globals())
