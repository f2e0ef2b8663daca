"""Jobs that run out of memory in every place and manner. A line that must be blamed ends in a comment."""

import contextlib
import gc
import os
import signal
import sys
import time
import weakref

import torch
from oom_fixable import block, layers, rows, small_trainer
from torch import nn


class Greedy(nn.Module):
    def forward(self, x):
        return x.repeat(2000, 1)  # in forward


def in_forward():
    nn.Sequential(layers(1), Greedy())(rows(0.001))


def in_loss():
    output = layers(1)(rows(0.001))
    return output.repeat(2000, 1)  # in loss


def in_backward():
    table = nn.Embedding.from_pretrained(rows(0.55), freeze=False)
    table(torch.zeros(4, dtype=torch.long, device="cuda")).sum().backward()  # in backward


def in_optimizer():
    weights = nn.Parameter(rows(0.3))
    weights.grad = torch.empty_like(weights)
    torch.optim.AdamW([weights]).step()  # in optimizer


def in_loading():
    layers(10_000, device="meta").to_empty(device="cuda")  # in loading


def in_evaluation():
    small_trainer()()
    with torch.no_grad():
        layers(1)(rows(0.55))  # in evaluation


def in_generation():
    def generate(model):
        return model(rows(0.55))  # in generation

    generate(layers(1))


def wrapped():
    try:
        torch.empty(1 << 45, device="cuda")  # wrapped
    except torch.OutOfMemoryError as error:
        raise RuntimeError("stage 0 failed to run forward") from error


def raises(text):
    train = small_trainer()
    train()
    raise RuntimeError(text)  # raises


def spawned(text):
    torch.multiprocessing.start_processes(lambda _: raises(text), start_method="fork")


def catches(times, then_dies):
    """Returns how often the heap was searched, and whether a tensor outlived an OOM."""
    searches = []
    sys.addaudithook(lambda event, _: event == "gc.get_objects" and searches.append(event))
    gc.disable()  # so that a cycle through a frame would show

    def attempt(outlived):
        held = block(0.1)
        outlived.append(weakref.ref(held))
        block(2)

    references = []
    for _ in range(times):
        try:
            attempt(references)
        except torch.OutOfMemoryError:
            continue
    if then_dies:
        model = layers(3)
        model(block(2))
    return {"searches": len(searches), "alive": sum(bool(each() is not None) for each in references)}


def lets_go():
    """Returns what is still allocated after the census of the first steps, and after an OOM in backward."""
    gc.disable()
    train = small_trainer()
    train()
    before_bytes, held = torch.cuda.memory_allocated(), block(0.1)
    train()
    del held
    after_steps_bytes = torch.cuda.memory_allocated() - before_bytes
    with contextlib.suppress(torch.OutOfMemoryError):
        in_backward()
    return [after_steps_bytes, torch.cuda.memory_allocated() - before_bytes]


def pretend_to_give_up():
    """In a handler, so that the probe takes the census of a fatal OOM."""
    with contextlib.suppress(SystemExit):
        sys.exit(1)


def compiled():
    """Returns the files of the functions that torch.compile took up, with an OOM and the first steps among them."""
    from torch._dynamo.convert_frame import input_codes

    model = layers(1)
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="eager")
    def train(batch, copies):
        loss = model(batch).sum()
        torch._dynamo.graph_break()
        loss.backward()
        optimizer.step()
        return batch.repeat(copies, 1)

    for _ in range(3):
        train(rows(0.001), 1)
    try:
        train(rows(0.001), 2000)
    except torch.OutOfMemoryError:
        pretend_to_give_up()
        return sorted({reference().co_filename for reference in input_codes.seen if reference()})


def frozen():
    model = layers(1)
    gc.freeze()
    model(rows(0.55))


def under_modes():
    """Returns what the job's own modes, and torch's counters, saw of an OOM's census."""
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Touchy:
        def __getattribute__(self, name):
            seen.append(name)
            raise AssertionError(name)

    odd = [Touchy(), rows(0.01)._lazy_clone(), torch.empty(4, 4).to_sparse(), nn.LazyLinear(4), layers(1)]
    odd.append(odd[1]._lazy_clone())
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with Functions(), Operators():
        try:
            torch.empty(1 << 45, device="cuda")
        except torch.OutOfMemoryError:
            pretend_to_give_up()
    return {"seen": seen, "allocations": torch.cuda.memory_stats()["allocation.all.allocated"] - allocations}


def keeps_graphs():
    """Slowly enough for the agent to see the floor rise."""
    train, model, losses = small_trainer(), layers(2), []
    while True:
        train()
        losses.append(model(rows(0.004)).sum())
        time.sleep(0.1)


def fills_ram(cgroup, go, in_worker=False):
    with open(f"{cgroup}/cgroup.procs", "w") as members:
        members.write(str(os.getpid()))
    block(0.01)
    while not os.path.exists(go):
        time.sleep(0.05)

    def fill(_):
        return [b"\1" * (8 << 20) for _ in range(500)]

    return len(next(iter(torch.utils.data.DataLoader([0], num_workers=int(in_worker), collate_fn=fill))))


def waits():
    block(0.01)
    signal.pause()


def view(path):
    """The snapshot, as torch's own tools for it sum it up."""
    import pickle

    from torch.cuda import _memory_viz

    with open(path, "rb") as file:
        snapshot = pickle.load(file)
    _memory_viz.trace_plot(snapshot)
    return _memory_viz.memory(snapshot, format_flamegraph=lambda lines: lines)
