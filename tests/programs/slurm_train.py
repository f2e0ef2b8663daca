"""A training script that knows nothing of rankmem. Task N holds N + 1 GiB, until its standard input closes."""

import os
import sys

import torch

task = int(os.environ["SLURM_PROCID"])
torch.cuda.set_device(task % torch.cuda.device_count())
held = torch.empty((task + 1) << 30, dtype=torch.uint8, device="cuda")
sys.stdin.read()
sys.stdout.write(f"task {task} of job {os.environ['SLURM_JOB_ID']} finished\n")
