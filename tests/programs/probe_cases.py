"""Jobs for the nursery that test the probe's own limits."""

import contextlib
import copy
import os
import pickle
import signal
import sys
import threading
import time
import traceback

import torch
from oom_fixable import WIDTH, block, layers, rows, small_trainer, step
from torch import nn
from torch.optim import optimizer as optimizers

from rankmem import _counters, _model_size, _recovery, _reporter


def strips_the_hook():
    train = small_trainer()
    train()
    optimizers._global_optimizer_post_hooks.clear()
    train()


def breaks_the_breakdown():
    _model_size._breakdown.outline = lambda *args: 1 / 0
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


def retries(times):
    """Returns how often a failed attempt's tensor outlived its handler, while the probe's thread kept looking."""

    def attempt():
        held = block(0.1)
        return held, block(2)

    _reporter.LOOK_SECONDS, outlived = 0.001, 0
    block(0.01)
    for _ in range(times):
        try:
            attempt()
        except torch.OutOfMemoryError:
            time.sleep(0.001)
        outlived += bool(torch.cuda.memory_allocated())
    return outlived


def waits_for_a_dead_thread():
    _recovery.STUCK_SECONDS = 2
    small_trainer()()
    threading.Thread(target=block, args=(2,)).start()
    signal.pause()


def hangs_after_a_librarys_error():
    _recovery.STUCK_SECONDS = 2
    block(0.01)
    try:
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
    finally:
        signal.pause()


def uses_exits_as_values():
    class Holder:
        leave = sys.exit

    try:
        Holder().leave(3)
    except SystemExit as ending:
        return [ending.code, *(pickle.loads(pickle.dumps(each)) is each for each in (sys.exit, os._exit))]


def compiles_code_that_makes_modules():
    """Returns the number of graphs."""
    model, graphs = nn.ModuleList(layers(3)), []

    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def loss(batch):
        try:
            raise torch.OutOfMemoryError("too long")
        except torch.OutOfMemoryError:
            batch = batch + 1
        for layer in model[:2]:
            batch = layer(batch)
        return nn.CrossEntropyLoss(weight=torch.ones(WIDTH, device="cuda"))(batch, batch)

    for _ in range(3):
        loss(rows(0.001))
        layers(1)
    return len(graphs)
