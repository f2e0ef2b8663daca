"""What stands out in one sample of a node's GPUs, such as nvidia-smi gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankmem_core.alerts.skew import stands_out
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.oom.shrinking import BIND_EACH_RANK
from rankmem_core.processes import LARGEST_CONTEXT_BYTES, SMALLEST_CONTEXT_BYTES
from rankmem_core.wording import MIB, count, size

NEAR_FULL_SHARE = 0.90
IDLE_BYTES, IDLE_SHARE = 500 * MIB, 0.01  # below either, a GPU holds a desktop or a bare context at most
STRAY_SHARE = 0.6  # the most that a stray context holds, beside its process's main use


@dataclass(frozen=True)
class GpuUse:
    index: int | None
    name: str | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None


@dataclass(frozen=True)
class ProcessUse:
    gpu: int | None
    pid: int
    name: str | None = None
    used_bytes: int | None = None
    graphics_only: bool = False


@dataclass(frozen=True)
class Finding:
    name: str
    gpu: int | None
    summary: str
    advice: str


def find(gpus: Sequence[GpuUse], processes: Sequence[ProcessUse]) -> list[Finding]:
    compute = [process for process in processes if not process.graphics_only]
    strays = _strays(compute) or _strays_on_one_gpu(gpus, compute)
    busy = {process.gpu for process in set(compute) - set(strays)}
    working = [gpu for gpu in gpus if _is_working(gpu, processes, gpu.index in busy)]
    return [*_stray_findings(strays), *_imbalances(working), *_near_full(gpus)]


def _used(holder: GpuUse | ProcessUse) -> int:
    return holder.used_bytes or 0


def _is_context_beside(process: ProcessUse, larger: ProcessUse) -> bool:
    return SMALLEST_CONTEXT_BYTES <= _used(process) <= min(LARGEST_CONTEXT_BYTES, STRAY_SHARE * _used(larger))


def _by_gpu(processes: Sequence[ProcessUse]) -> dict[int | None, list[ProcessUse]]:
    gpus = defaultdict(list)
    for process in processes:
        gpus[process.gpu].append(process)
    return gpus


def _strays(processes: Sequence[ProcessUse]) -> list[ProcessUse]:
    """Small CUDA contexts of processes that work on another GPU."""
    largest = {process.pid: process for process in sorted(processes, key=_used)}
    strays = []
    for gpu, here in _by_gpu(processes).items():
        small = [one for one in here if largest[one.pid].gpu != gpu and _is_context_beside(one, largest[one.pid])]
        # One process alone on several GPUs may well work on all of them, as under DataParallel.
        if len(small) > 1 or any(largest[process.pid].gpu == gpu for process in here):
            strays += small
    return strays


def _strays_on_one_gpu(gpus: Sequence[GpuUse], processes: Sequence[ProcessUse]) -> list[ProcessUse]:
    """Where only one GPU's rows were pasted: equal small copies of the program that fills it."""
    if len(gpus) == 1 or len(_by_gpu(processes)) != 1:
        return []
    owner = max(processes, key=_used)
    copies = [process for process in processes if process.name == owner.name and _is_context_beside(process, owner)]
    alike = len(copies) >= 2 and min(map(_used, copies)) >= 0.9 * max(map(_used, copies))
    return copies if alike else []


def _stray_findings(strays: Sequence[ProcessUse]) -> Iterator[Finding]:
    for gpu, here in _by_gpu(strays).items():
        summary = (
            f"{_gpu_name(gpu)} loses {size(sum(map(_used, here)))} to "
            f"{count(len(here), 'small context')}, as ranks that work on other GPUs leave behind."
        )
        yield Finding("stray_context", gpu, summary, BIND_EACH_RANK)


def _is_working(gpu: GpuUse, processes: Sequence[ProcessUse], has_compute: bool) -> bool:
    if not gpu.total_bytes:
        return False
    # In a container the list of processes is partial, so only what it does show can rule a GPU out.
    idle_bytes = 0 if has_compute else sum(_used(process) for process in processes if process.gpu == gpu.index)
    return _used(gpu) - idle_bytes >= max(IDLE_BYTES, IDLE_SHARE * gpu.total_bytes)


def _imbalances(working: Sequence[GpuUse]) -> Iterator[Finding]:
    remaining = sorted(working, key=_used, reverse=True)
    while remaining:
        fullest, *rest = remaining
        capacity = fullest.total_bytes or 0
        # GPUs of different sizes seldom serve one job, so they are not compared.
        peers = [gpu for gpu in rest if abs((gpu.total_bytes or 0) - capacity) <= 0.1 * capacity]
        remaining = [gpu for gpu in rest if gpu not in peers]
        if peers and stands_out(_used(fullest), capacity, [_used(peer) for peer in peers], Thresholds()):
            summary = (
                f"{_gpu_name(fullest.index)} holds {size(_used(fullest))}, "
                f"{size(_used(fullest) - _used(peers[-1]))} more than {_gpu_name(peers[-1].index)}."
            )
            advice = (
                f"If these GPUs serve one job, {_gpu_name(fullest.index)} limits it. Move layers off that GPU, "
                "or look for what only it does: gathering outputs, loading checkpoints, evaluating."
            )
            yield Finding("imbalance", fullest.index, summary, advice)


def _near_full(gpus: Sequence[GpuUse]) -> Iterator[Finding]:
    advice = (
        "A full GPU may be mostly PyTorch's cache, which is harmless. Compare torch.cuda.max_memory_allocated() "
        "with the GPU's size, or run the job under `rankmem run`, to see the real headroom."
    )
    for gpu in gpus:
        if gpu.total_bytes and _used(gpu) >= NEAR_FULL_SHARE * gpu.total_bytes:
            summary = f"{_gpu_name(gpu.index)} is {_used(gpu) / gpu.total_bytes:.0%} full."
            yield Finding("near_full", gpu.index, summary, advice)


def _gpu_name(index: int | None) -> str:
    return "A GPU" if index is None else f"GPU {index}"
