"""One sample of a node's GPUs, as any of nvidia-smi's formats gives it."""

import re
from dataclasses import dataclass, field, replace

from rankmem_core.alerts.findings import GpuUse, ProcessUse
from rankmem_core.wording import GIB, KIB, MIB

MOST_GPUS = 64

# nvidia-smi prints whole numbers, so a mark before three digits is a spreadsheet's grouping. Its "MB" is MiB.
_SIZE = re.compile(
    r"(?:(\d{1,3}(?:[,. '’]\d{3}){1,4})|(\d{1,15}))(?:[.,](\d{1,9}))?(E[+-]?\d\d?)? ?(?:([KMG]?)i?B)?", re.IGNORECASE
)
_UNITS = {"": 1, "K": KIB, "M": MIB, "G": GIB}


@dataclass
class SmiSample:
    gpus: list[GpuUse] = field(default_factory=list)
    processes: list[ProcessUse] = field(default_factory=list)
    # CSV names a process's GPU by UUID or bus id, and perhaps only another file says which index that is.
    gpu_indices: dict[str, int] = field(default_factory=dict)
    process_gpus: list[str] = field(default_factory=list)

    @property
    def used_bytes(self) -> int:
        return sum(gpu.used_bytes or 0 for gpu in self.gpus) or sum(one.used_bytes or 0 for one in self.processes)


def read_size(text: str, unit: str = "M") -> int | None:
    """None for N/A, ERR!, Insufficient Permissions and the like."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return None
    grouped, whole, decimals, exponent, own_unit = match.groups()
    number = float(f"{whole or re.sub('[^0-9]', '', grouped) or 0}.{decimals or 0}{exponent or ''}")
    size_bytes = round(number * _UNITS.get((unit if own_unit is None else own_unit).upper(), MIB))
    return size_bytes if size_bytes < 1 << 50 else None


def fullest(samples: list[SmiSample]) -> SmiSample:
    """The sample that shows the most in use, with processes from another when it lists none itself."""
    latest_first = samples[::-1]
    best = max(latest_first, key=lambda sample: (bool(sample.gpus), sample.used_bytes), default=SmiSample())
    listing = best
    if not best.processes:
        lists = [sample for sample in latest_first if not sample.gpus]
        listing = max(lists, key=lambda sample: sample.used_bytes, default=best)
    return SmiSample(best.gpus, _placed(listing, best))


def _placed(listing: SmiSample, gpus: SmiSample) -> list[ProcessUse]:
    if not listing.process_gpus:
        return listing.processes
    only_gpu = gpus.gpus[0].index if len(gpus.gpus) == 1 and len(set(listing.process_gpus)) == 1 else None
    return [
        replace(process, gpu=gpus.gpu_indices.get(gpu, only_gpu)) if process.gpu is None else process
        for process, gpu in zip(listing.processes, listing.process_gpus, strict=True)
    ]
