"""Sleeps and wakes as vLLM does, by giving its memory back without torch's knowing. Each line of input is a step."""

import ctypes
import sys

import torch

GIB = 1 << 30
cuda = ctypes.CDLL(None)
cache = torch.empty(30 * GIB, dtype=torch.uint8, device="cuda")
pages = ctypes.c_void_p(cache.data_ptr())
for step in map(str.strip, sys.stdin):
    if step == "sleep":
        assert cuda.cudaFree(pages) == 0
    elif step == "train":
        batch = torch.empty(20 * GIB, dtype=torch.uint8, device="cuda")
    elif step == "wake":
        batch = None
        torch.cuda.empty_cache()
        assert cuda.cudaMalloc(ctypes.byref(pages), ctypes.c_size_t(30 * GIB)) == 0
    elif step == "overflow":
        torch.empty(25 * GIB, dtype=torch.uint8, device="cuda")
