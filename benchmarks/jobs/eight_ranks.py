"""A rank on each of eight cards, training until it is killed. They are forked, so torch is loaded only once."""

import os
import time

import torch

RANKS = 8
STEP_SECONDS = 0.25  # simulated kernels take no time


def train(rank):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "RANKMEM_JOB_ID": "benchmark"}
    torch.cuda.set_device(rank)
    model = torch.nn.Linear(4096, 4096, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        optimizer.zero_grad()
        loss = model(torch.ones(512, 4096, device="cuda")).sum()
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
