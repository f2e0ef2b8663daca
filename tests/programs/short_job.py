"""short_job.py HOW  Allocates 1 GiB and ends: `at-once`, after a `rest`, or with a cache that is always `moving`."""

import sys
import time

import torch

weights = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
until = time.monotonic() + (0 if sys.argv[1] == "at-once" else 1.5)
while time.monotonic() < until:
    if sys.argv[1] == "moving":
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
    else:
        time.sleep(0.05)
