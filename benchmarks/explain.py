"""Times `rankmem explain` on large logs of several shapes, and measures its peak memory.

Usage: python benchmarks/explain.py [MEGABYTES]. Each log is written to a temporary folder and deleted.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def write_log(path: Path, filler: bytes, size_bytes: int) -> None:
    repeats = max(size_bytes // len(filler), 1)
    with path.open("wb") as log:
        for repeat in range(repeats):
            log.write(OOM.rstrip().encode() + filler if repeat == repeats // 2 else filler)


def measure(path: Path) -> str:
    started = time.monotonic()
    with subprocess.Popen(["rankmem", "explain", "--json", path], stdout=subprocess.PIPE) as process:
        answer = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    seconds, cpu_seconds = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    found = f"{answer['cause']}, {len(answer['ooms'])} listed"
    return f"{seconds:5.1f} s  {cpu_seconds:5.1f} s of CPU  {usage.ru_maxrss * 1024 / 1e6:4.0f} MB  {found}"


def main() -> None:
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for name, filler in FILLERS.items():
            write_log(path, filler.encode(), megabytes * 10**6)
            print(f"{name:18} {measure(path)}", flush=True)


if __name__ == "__main__":
    main()
