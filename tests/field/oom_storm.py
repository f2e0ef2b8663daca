"""Tries each of 3,000 inputs whole, catches the OOM, and falls back to pieces, as libraries do with workspaces.

Right: a caught OOM stays cheap, and nobody is paged. The job asserts that the median one takes under 1 ms of CPU time
(alone, about 0.1) and never waits. Unlike time by the clock, both hold on a busy machine.
"""

import resource
import statistics
import time

import torch
from common import pause


def waits_so_far() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def main() -> None:
    points = torch.empty(100_000, 64, device="cuda")
    index = torch.empty(30 << 30, dtype=torch.uint8, device="cuda")
    pause(2)  # loading the index
    costs, waits, deadline = [], [], time.monotonic() + 15
    while len(costs) < 3000 and time.monotonic() < deadline:
        began, waited = time.thread_time(), waits_so_far()
        try:
            points @ points.T
        except torch.cuda.OutOfMemoryError:
            costs.append(time.thread_time() - began)
            waits.append(waits_so_far() - waited)
            for piece in points.chunk(8):
                piece @ points.T
    del index
    median_ms = 1000 * statistics.median(costs)
    print(f"caught {len(costs)}, in a median of {median_ms:.2f} ms and {statistics.median(waits)} waits")
    assert median_ms < 1
    assert statistics.median(waits) == 0


if __name__ == "__main__":
    main()
