"""launch_spawn.py STORE: two ranks under mp.spawn, which join a process group in reverse order if STORE is given."""

import sys

import torch
import torch.distributed as dist


def work(index, store):
    if store:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=1 - index, world_size=2)
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for _ in range(3 + index):  # so that the report shows which process is which
        weight.sum().backward()
        optimizer.step()


if __name__ == "__main__":
    torch.cuda.get_device_name()  # initialises CUDA in a process that is no rank
    torch.multiprocessing.spawn(work, args=(sys.argv[1],), nprocs=2)
