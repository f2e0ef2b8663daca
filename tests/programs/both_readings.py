"""Allocates, frees and fails at random, and prints as JSON what the probe read after each move, and what torch says."""

import contextlib
import json
import random

import torch

from rankmem._allocator import Allocators

torch.cuda.init()
allocators, chance, held = Allocators(torch), random.Random(0), [torch.empty(1, device="cuda")]
total_bytes = allocators.totals_bytes[0]
moves = [
    *[lambda: held.append(torch.empty(int(total_bytes ** chance.random() / 8) + 1, dtype=torch.uint8, device="cuda"))]
    * 8,
    *[lambda: held and held.pop(chance.randrange(len(held))) is None] * 6,
    lambda: torch.empty(total_bytes, dtype=torch.uint8, device="cuda"),
    torch.cuda.empty_cache,
    torch.cuda.reset_peak_memory_stats,
    torch.cuda.reset_accumulated_memory_stats,
]
ours, torchs = [allocators.read(0)], [allocators._ask_torch(0)]
for _ in range(400):
    with contextlib.suppress(RuntimeError):  # on gpusim, a failure to expand a segment is a plain CUDA error
        chance.choice(moves)()
    ours.append(allocators.read(0))
    torchs.append(allocators._ask_torch(0))
print(json.dumps([ours, torchs]))
