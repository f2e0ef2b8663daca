"""Captures a CUDA graph that needs 64 MiB, and prints the MiB that stay reserved with it and after it."""

import torch

source = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    source.repeat(2)
graph.replay()
del source
torch.cuda.empty_cache()
with_graph = torch.cuda.memory_reserved()
del graph
torch.cuda.empty_cache()
print(with_graph >> 20, torch.cuda.memory_reserved() >> 20)
