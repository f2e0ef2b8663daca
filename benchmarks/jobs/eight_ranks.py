"""A rank on each of eight GPUs, training until it is killed. They are forked, so torch is loaded only once.

Once the file that the argument names exists, each step has a new length and gives the cache back, so that reserved
memory never stands still.
"""

import itertools
import os
import sys
import time

import torch

RANKS = 8
STEP_SECONDS = 0.25  # simulated kernels take no time


def train(rank):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "RANKMEM_JOB_ID": "benchmark"}
    torch.cuda.set_device(rank)
    model = torch.nn.Linear(4096, 4096, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in itertools.count():
        optimizer.zero_grad()
        length = 512
        if os.path.exists(sys.argv[1]):
            torch.cuda.empty_cache()
            length = 2048 * (1 + step % 11)
        loss = model(torch.ones(length, 4096, device="cuda")).sum()
        time.sleep(STEP_SECONDS)
        loss.backward()
        optimizer.step()


def main():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # the first optimizer loads the compiler, which is slow
    for rank in range(RANKS):
        if not os.fork():
            train(rank)
    os.wait()


if __name__ == "__main__":
    main()
