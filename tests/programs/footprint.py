"""Trains on its last GPU, and prints as JSON all that a probe might disturb."""

import gc
import hashlib
import json
import os
import sys
import threading
import traceback

import pynvml
import torch

MIB = 1 << 20


def held():
    """The bytes that NVML counts for this process on each GPU."""
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    listed = map(pynvml.nvmlDeviceGetComputeRunningProcesses, handles)
    return [sum(each.usedGpuMemory for each in processes if each.pid == os.getpid()) for processes in listed]


def train(model, optimizer, step, device):
    for _ in range(3):
        model(torch.ones(4, 8, device=device)).sum().backward()
        step()
        optimizer.zero_grad()


def compiled_graphs():
    """The size of each graph of a compiled model, and then of a compiled optimizer step; and the weights after."""
    graphs = []

    def count(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train(torch.compile(model, backend=count), optimizer, optimizer.step, "cpu")
    of_model = list(graphs)
    train(model, optimizer, torch.compile(lambda: optimizer.step(), backend=count), "cpu")  # noqa: PLW0108
    counters = torch._dynamo.utils.counters
    return {
        "model": of_model,
        "step": graphs[len(of_model) :],
        "frames": counters["frames"]["total"],
        "breaks": sum(counters["graph_break"].values()),
        "weights": hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest(),
    }


def oom_traceback(device):
    try:
        torch.empty(1 << 42, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return traceback.format_exc()


def main():
    gc.disable()  # as large jobs do; a reference cycle of the probe's would then hold tensors for good
    pynvml.nvmlInit()
    facts = {"after_import": [torch.cuda.is_initialized(), held(), threading.active_count()]}
    facts["modules_after_import"] = sorted(sys.modules)
    device = torch.device("cuda", 1)
    torch.cuda.set_device(device)
    model = torch.nn.Linear(8, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    torch.empty(512 * MIB, dtype=torch.uint8, device=device)
    train(model, optimizer, optimizer.step, device)
    facts["traceback"] = oom_traceback(device)
    print("trained", flush=True)
    sys.stdin.readline()  # until the probe has been seen to report
    facts["held"] = held()
    facts["allocator"] = torch.cuda.memory_stats(device)
    facts["threads"] = [thread.name for thread in threading.enumerate()]
    facts["modules"] = sorted(sys.modules)
    facts["graphs"] = compiled_graphs()
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
