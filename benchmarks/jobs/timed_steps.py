"""A rank with a step of about 2.4 ms, which trains when it is told to and says what that cost.

Usage: timed_steps.py MONITOR SOCKET. Each line on the socket is a number of steps, and is answered with a line of JSON.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path

import pynvml
import torch
from torch.optim import optimizer as optimizers

LAYERS = 48


class HookTimer:
    """The training thread's CPU time in the hooks after an optimizer step, which is where the probe runs.

    Whole steps differ from each other by far more than the probe costs, so it cannot be had from them.
    """

    def __init__(self):
        self.total_ns = 0
        first = optimizers.register_optimizer_step_post_hook(self._before)
        optimizers._global_optimizer_post_hooks.move_to_end(first.id, last=False)
        optimizers.register_optimizer_step_post_hook(self._after)

    def _before(self, *_):
        self.total_ns -= time.thread_time_ns()

    def _after(self, *_):
        self.total_ns += time.thread_time_ns()


def other_threads_seconds():
    """Python's own threads, so not autograd's."""
    others = [each for each in threading.enumerate() if each is not threading.main_thread()]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in others)


def status_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def gpu_bytes():
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    holders = [each for handle in handles for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    return sum(each.usedGpuMemory for each in holders if each.pid == os.getpid())


def start_peer(monitor, model):
    """Returns what has to be round each step. rankmem needs nothing here."""
    if monitor == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
        return lambda: traceml_ai.trace_step(model)
    if monitor == "stormlog":
        from stormlog.tracker import MemoryTracker

        MemoryTracker().start_tracking()
    return contextlib.nullcontext


def main(monitor, socket_path):
    pynvml.nvmlInit()
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, device="cuda") for _ in range(LAYERS)))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(32, 256, device="cuda")
    round_step, hooks = start_peer(monitor, model), HookTimer()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(socket_path)
    for line in connection.makefile():
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        hooks.total_ns, others_before, began = 0, other_threads_seconds(), time.perf_counter()
        for _ in range(int(line)):
            with round_step():
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
        costs = {
            "seconds": time.perf_counter() - began,
            "hook_seconds": hooks.total_ns / 1e9,
            "other_threads_seconds": other_threads_seconds() - others_before,
            "passing_bytes": status_bytes("VmHWM") - status_bytes("VmRSS"),
            "memory_bytes": status_bytes("RssAnon"),
            "threads": len(os.listdir("/proc/self/task")),
            "gpu_bytes": gpu_bytes(),
        }
        connection.sendall(json.dumps(costs).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
