"""Failures that no trend announces, jobs that call for another alert, and growth that stops late."""

from collections import deque

import torch
from common import RANK, ballast, paced, pause, run
from models import Experts, Mlp, Recommender, Transformer, trainer


def oversized_request() -> None:
    train = trainer(Mlp())
    for _ in paced(200, 0.1):
        train(8192)
    points = torch.empty(400_000, 64, device="cuda")
    points @ points.T  # every pair at once


def fraction_cap() -> None:
    torch.cuda.set_per_process_memory_fraction(0.2)
    train = trainer(Transformer())
    for step in paced(250, 0.1):
        train(24000 if step == 200 else 4096)


def too_big_to_load() -> None:
    pause(14)  # the download
    shards = []
    for _ in paced(14, 0.4):
        shards.append(Mlp(8192, layers=4))


def first_backward() -> None:
    train = trainer(Recommender(rows=3_300_000), torch.optim.Adagrad)
    pause(20)  # the data loader starts
    train(2048)


def sudden_long_batch() -> None:
    train = trainer(Transformer(vocab=128256))
    for step in paced(150, 0.2):
        train(24000 if (step, RANK) == (110, 1) else 4096)


def stall() -> None:
    train = trainer(Transformer())
    for _ in paced(60, 0.1):
        train(4096)
    pause(45)


def cache_past_half() -> None:
    train = trainer(Experts())
    memory_bank = deque(maxlen=240)
    for _ in paced(340, 0.1):
        train(8192)
        memory_bank.append(ballast(64))


if __name__ == "__main__":
    run(globals())
