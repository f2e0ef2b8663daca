"""Under torchrun --max-restarts: rank 1 fails in the first attempt."""

import os
import sys

import torch

torch.empty(1 << 20, device="cuda")
attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
os.write(1, f"attempt {attempt} of rank {rank}\n".encode())
sys.exit(3 if (attempt, rank) == ("0", "1") else 0)
