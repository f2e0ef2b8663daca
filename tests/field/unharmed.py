"""Jobs that a monitor can hang or change. Each checks that itself. Right: they finish, and nobody is paged."""

import contextlib
import gc
import threading

import torch
from common import (
    TOO_LONG,
    TOO_LONG_TO_SERVE,
    batch,
    family_pss_mib,
    infer,
    language_model,
    learner,
    run,
    train,
    train_step,
)
from torch.utils.data import DataLoader


def logging_thread() -> None:
    """A thread logs memory statistics while the main one catches OOMs: both want the GIL and the allocator's lock."""
    model, done, log = language_model().eval(), threading.Event(), []

    def log_memory() -> None:
        while not done.wait(0.0005):
            log.append(torch.cuda.memory_allocated())

    logger = threading.Thread(target=log_memory, daemon=True)
    logger.start()
    for _ in range(300):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            infer(model, TOO_LONG_TO_SERVE)
        infer(model, seconds=0.03)
    done.set()
    logger.join()
    print(f"logged {len(log)} times")


def retry_needs_the_room() -> None:
    """With Python's collector off, as large jobs run it, a failed step's tensors must go with its exception.

    A monitor that keeps the exception or a frame keeps them too, and the smaller batch does not fit.
    """
    model, optimizer = learner()
    train(model, optimizer, 10)
    gc.disable()
    for _ in range(5):
        before = torch.cuda.memory_allocated()
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            train(model, optimizer, 1, TOO_LONG)
        assert torch.cuda.memory_allocated() == before, "the failed step's tensors are still held"
        train(model, optimizer, 8, TOO_LONG // 4)


def forked_skipper() -> None:
    """Skips batches that do not fit, while forked workers share a million rows that a walk of the heap would copy."""
    model, optimizer = learner()
    rows = [{"length": 256, "words": [row]} for row in range(1_000_000)]
    gc.collect()
    batches = iter(DataLoader(rows, batch_size=8, num_workers=2, multiprocessing_context="fork"))
    train(model, optimizer, 1, int(next(batches)["length"].sum()))
    before = family_pss_mib()
    for step in range(100):
        length = TOO_LONG if step % 25 == 10 else int(next(batches)["length"].sum())
        try:
            train_step(model, optimizer, batch(length), seconds=0.1)
        except torch.cuda.OutOfMemoryError:
            print(f"skipping batch {step}")
            optimizer.zero_grad()
    after = family_pss_mib()
    print(f"PSS went from {before} to {after} MiB")
    assert after < 1.05 * before


if __name__ == "__main__":
    run(globals())
