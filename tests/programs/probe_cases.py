"""Jobs for the nursery that test the probe's own limits."""

import contextlib
import copy
import os
import time
import traceback

import torch
from oom_fixable import WIDTH, block, layers, rows, small_trainer, step
from torch import nn
from torch.optim import optimizer as optimizers

from rankmem import _counters, _model_size


def strips_the_hook():
    train = small_trainer()
    train()
    optimizers._global_optimizer_post_hooks.clear()
    train()


def breaks_the_breakdown():
    _model_size._census.outline = lambda *args: 1 / 0
    train = small_trainer()
    for _ in range(3):
        train()


def has_another_layout():
    _counters.find_tail = lambda words: None
    train = small_trainer()
    for _ in range(5):
        train()
        time.sleep(0.15)
    return torch.cuda.max_memory_allocated()


def has_frozen_copies():
    model = nn.Sequential(layers(2), nn.BatchNorm1d(WIDTH, affine=False, device="cuda").eval())
    teacher, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.AdamW(model[0].parameters())
    kept = block(0.1)
    for _ in range(3):
        step(model[0], optimizer, rows(0.001))
    return [len(teacher), kept.numel()]


def tidies_up_before_dying(steps):
    """As Lightning does, or a main() that prints its error and returns a status."""

    def main():
        model = layers(2)
        optimizer = torch.optim.AdamW(model.parameters())
        try:
            for share in [0.001] * steps + [0.55]:
                step(model, optimizer, rows(share))
        except torch.OutOfMemoryError:
            traceback.print_exc()

    main()
    os._exit(1)


def storms(times):
    for _ in range(times):
        with contextlib.suppress(torch.OutOfMemoryError):
            block(2)


def compiles_code_that_makes_modules():
    """Returns the number of graphs."""
    model, graphs = nn.ModuleList(layers(3)), []

    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def loss(batch):
        for layer in model[:2]:
            batch = layer(batch)
        return nn.CrossEntropyLoss(weight=torch.ones(WIDTH, device="cuda"))(batch, batch)

    for _ in range(3):
        loss(rows(0.001))
        layers(1)
    return len(graphs)
