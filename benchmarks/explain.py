"""Times `rankmem explain` on large logs of several shapes, and measures its peak memory.

Each log is written to a temporary folder and deleted.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.table import Row, spread
from support.host import PYTHON, RANKMEM

OOM = (
    "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of "
    "40.00 GiB of which 512.00 MiB is free. Including non-PyTorch memory, this process has 39.50 GiB memory in use. "
    "Of the allocated memory 38.50 GiB is allocated by PyTorch, "
    "and 256.00 MiB is reserved by PyTorch but unallocated.\n"
)
STEP = "[rank{0}]: 2025-01-12 10:00:{0:02},120 INFO step {1} loss 2.{1} memory allocated 31.2GiB tok/s 4{1}\n"
STEPS = "".join(STEP.format(step % 8, step) for step in range(5000))
FILLERS = {
    "ordinary lines": STEPS,
    "one long line": STEPS.replace("\n", " "),
    "progress bars": "".join(f"\r 45%|████▌     | {step}/9000 [01:02<01:15, 6.1it/s]" for step in range(9000)),
    "only OOM messages": OOM * 1000,
}
# A child's peak starts at its parent's, so a small process stands between.
PEAK_OF_CHILD = """import os, sys
print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss, file=sys.stderr)"""


def write_log(path: Path, filler: bytes, size_bytes: int) -> None:
    repeats = max(size_bytes // len(filler), 1)
    with path.open("wb") as log:
        for repeat in range(repeats):
            log.write(OOM.rstrip().encode() + filler if repeat == repeats // 2 else filler)


def _explain(path: Path) -> tuple[float, int]:
    """Its seconds, and its peak bytes."""
    started = time.monotonic()
    command = [PYTHON, "-S", "-c", PEAK_OF_CHILD, RANKMEM, "explain", "--json", path]
    result = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(result.stdout)["ooms"], "it did not find the OOM"
    return time.monotonic() - started, int(result.stderr) * 1024


def measure(quick: bool) -> Iterator[Row]:
    rounds, megabytes = (1, 1) if quick else (3, 1000)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for name, filler in FILLERS.items():
            write_log(path, filler.encode(), megabytes * 10**6)
            seconds, peaks_bytes = zip(*(_explain(path) for _ in range(rounds)), strict=True)
            result = f"{spread(seconds, 's')}; {max(peaks_bytes) / 1e6:.0f} MB at most"
            yield Row("`explain`", f"{megabytes:,} MB of {name}", "", result)
