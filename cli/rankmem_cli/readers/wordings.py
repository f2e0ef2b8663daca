"""The wordings that `explain` knows in a log. A new one is a row here.

Patterns match squeezed text: lower case, with no spaces or quotes, so that line wrapping makes no difference.
"""

from typing import NamedTuple


class Wording(NamedTuple):
    kind: str  # a message's OomContext.source, or one of the three kinds below
    keyword: bytes  # some words of it, in lower case but not squeezed; large files are read only around these
    pattern: str


MENTION = "mention"  # says that the allocator failed, but with no figures, so it may be only a title or an echo
HOST_KILL = "host_kill"
RETRY = "retry"  # the allocator's warning, after which it frees its cache and tries again

WORDINGS = (
    Wording("allocator", b"out of memory", r"outofmemory[.:]?(?:triedtoallocate|allocationwaspreemptively)"),
    Wording("allocator", b"tried to allocate", r"triedtoallocate[\d.,]{1,24}(?:bytes|[kmgt]i?b)[.(]gpu"),
    Wording("allocator", b"tried to allocate", r"triedtoallocatemorethan1eb"),
    Wording("allocator", b"out of memory", r"allocationondevice\d{1,3}wouldexceed"),
    Wording("allocator", b"outofmemory", r"outofmemoryerror:allocationondevice"),
    Wording("host", b"tried to allocate", r"defaultcpuallocator:(?:cantallocate|notenough)memory"),
    Wording("host", b"failed to cuda", r"failedtocudahostalloc"),
    Wording("host", b"_allocation_failed", r"cudnn_status_internal_error_host_allocation_failed"),
    Wording("NCCL", b"out of memory", r"cudafailure2?outofmemory"),
    Wording("NCCL", b"failed to cuda", r"failedtocuda[cm]alloc"),
    Wording("cuBLAS", b"_alloc_failed", r"cublas_status_alloc_failed"),
    Wording("cuDNN", b"_alloc_failed", r"cudnn_status_alloc_failed"),
    Wording("cuDNN", b"_allocation_failed", r"cudnn_status_internal_error_device_allocation_failed"),
    Wording("CuPy", b"out of memory", r"outofmemoryallocating[\d,]{1,26}bytes"),
    Wording("cuSOLVER", b"_alloc_failed", r"cusolver_status_alloc_failed"),
    Wording("cuSPARSE", b"_alloc_failed", r"cusparse_status_alloc_failed"),
    Wording("cuFFT", b"_alloc_failed", r"cufft_alloc_failed"),
    Wording("CUDA", b"out of memory", r"cuda(?:(?:driver|runtime)?error(?:\(2\))?|\]):outofmemory"),
    Wording("CUDA", b"out_of_memory", r"cuda_error_out_of_memory"),
    Wording("HIP", b"out of memory", r"hiperror:outofmemory"),
    Wording("HIP", b"outofmemory", r"hiperroroutofmemory(?!inhttp)"),
    Wording(MENTION, b"out of memory", r"(?:cuda|hip)outofmemory(?![.:]?(?:triedtoallocate|allocationwas))"),
    # torch fails to word its own message on MIG and Jetson.
    Wording(MENTION, b"r internal assert failed", r"nvml_success==rinternalassertfailed(?=.{0,200}cudacachingalloc)"),
    Wording(HOST_KILL, b"oom_kill", r"detected\d{1,6}oom_kill"),
    Wording(HOST_KILL, b"oom-kill", r"detected\d{1,6}oom-kill|invokedoom-killer|oom-kill:"),
    Wording(HOST_KILL, b"out of memory", r"outofmemory:kill(?:ed)?process|task\d{1,6}:outofmemory"),
    Wording(HOST_KILL, b"killed", r"oomkilled(?!:false)|killedbythe(?:cgroupout-of-memory|oomkiller)"),
    Wording(HOST_KILL, b"killed", r"noderunninglowonmemory"),
    Wording(RETRY, b"failed with oom", r"failedwithoomondevice"),
)

# Where each figure is in a message from the allocator. SIZE stands for a number with its unit.
FIGURES = {
    "requested": ("triedtoallocateSIZE", "requested(?:size)?:SIZE"),
    "total": ("totalcapaci?tyofSIZE", "SIZEtotalcapaci?ty", "device(?:limit|total):SIZE"),
    "free": ("SIZEisfree", ";SIZEfree", r"free\(accordingto(?:cuda|hip)\):SIZE"),
    "allocated": ("SIZEisallocatedby", "SIZEalreadyallocated", "currentlyallocated:SIZE"),
    "reserved": ("SIZEreserved(?:in|$)",),
    "cached": ("SIZEisreservedby", ";SIZEcached"),
    "cap": ("SIZEallowed", r"memoryfraction\).{0,100}?:SIZE"),
    "private_pools": ("SIZEallocatedinprivatepools",),
    "process": ("thisprocesshasSIZE",),
}
