"""Tells from an exception whether memory ran out, and whose allocation it was."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

ALLOCATOR = ""
HOST_SOURCES = ("host", "worker")

_UNIT_BYTES = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "EB": 1 << 60}
_REQUEST = re.compile(
    r"(?:[Tt]ried to allocate(?: more than)?|Requested(?: size)? *:|CUDA \w*alloc(?: async)?) "
    r"(\d{1,20}(?:\.\d{1,9})?) ?(bytes|[KMG]iB|EB)"
)
_SOURCES = {
    ALLOCATOR: r"(?:CUDA|HIP) out of memory|would exceed (?:allowed memory|per_process)"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at \S{0,200}CUDACachingAllocator",
    "host": r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|Failed to CUDA host alloc",
    "worker": r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
    "NCCL": r"Cuda failure (?:2 )?'out of memory'|Failed to CUDA [cm]alloc",
    "cuBLAS": r"CUBLAS_STATUS_ALLOC_FAILED",
    "cuDNN": r"CUDNN_STATUS_ALLOC_FAILED",
    "cuSOLVER": r"CUSOLVER_STATUS_ALLOC_FAILED",
    "cuSPARSE": r"CUSPARSE_STATUS_ALLOC_FAILED",
    "cuFFT": r"CUFFT_ALLOC_FAILED",
    "CUDA": r"(?:CUDA (?:driver )?error|HIP error|Triton Error \[CUDA\]): out of memory"
    r"|hipErrorOutOfMemory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
}
_TEXT_LIMIT = 20_000


class Failure(NamedTuple):
    source: str
    requested_bytes: int | None
    error: BaseException


def find(chain: Iterable[BaseException]) -> Failure | None:
    """The first failure for want of memory in a chain of exceptions that lists the latest first."""
    return next(filter(None, map(_failure, reversed(list(chain)))), None)


def _failure(error: BaseException) -> Failure | None:
    if type(error).__module__.startswith("torch.multiprocessing"):
        return None  # a parent's copy of its child's error, which the child has reported
    # str() would run the job's own code.
    text = " ".join(arg[:_TEXT_LIMIT] for arg in error.args if isinstance(arg, str))
    source = next((source for source, sign in _SOURCES.items() if re.search(sign, text)), None)
    if source is None:
        return Failure("host", None, error) if isinstance(error, MemoryError) else None
    request = _REQUEST.search(text)
    return Failure(source, int(float(request[1]) * _UNIT_BYTES[request[2]]) if request else None, error)
