"""The allocator's own list of its blocks: the largest free one, and on request a file for PyTorch's memory viewer."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any

FOLDER_VARIABLE = "RANKMEM_SNAPSHOT_DIR"
HISTORY_ENTRIES = 20_000
BLOCKS_LIMIT = 100_000  # listing them builds a dict for each, under the GIL
FILE_LIMIT_BYTES = 64 << 20


def record_history_if_asked(torch: Any) -> None:
    if os.environ.get(FOLDER_VARIABLE) and not torch._C._cuda_isHistoryEnabled():  # else the job has its own
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=HISTORY_ENTRIES)


def largest_free_bytes(torch: Any, device: int) -> int | None:
    if not _few_blocks(torch):
        return None
    try:
        segments = torch.cuda.memory_snapshot(include_traces=False)
    except TypeError:  # older versions always copy the history, which the job may have left unbounded
        if torch._C._cuda_isHistoryEnabled() and not os.environ.get(FOLDER_VARIABLE):
            return None
        segments = torch.cuda.memory_snapshot()
    blocks = (block for segment in segments if segment["device"] == device for block in segment["blocks"])
    return max((int(block["size"]) for block in blocks if block["state"] == "inactive"), default=0)


def write_if_asked(torch: Any, name: str) -> str:
    """Returns the file's path, or "" if there is none. A process has one file, which holds its latest snapshot."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or not _few_blocks(torch):
        return ""
    snapshot = torch.cuda.memory._snapshot()
    for entries in (HISTORY_ENTRIES, HISTORY_ENTRIES // 10, 1):
        snapshot["device_traces"] = [trace[-entries:] for trace in snapshot["device_traces"]]
        data = pickle.dumps(snapshot)
        if len(data) <= FILE_LIMIT_BYTES:
            return _write(os.path.abspath(os.path.join(folder, f"oom-{name}.pickle")), data)
    return ""


def _write(path: str, data: bytes) -> str:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    unfinished = f"{path}.{os.urandom(4).hex()}.part"
    try:
        with open(unfinished, "xb") as file:
            file.write(data)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)
    return path


def _few_blocks(torch: Any) -> bool:
    cards = map(torch._C._cuda_memoryStats, range(torch._C._cuda_getDeviceCount()))
    return bool(sum(stats["allocation"]["all"]["current"] for stats in cards) <= BLOCKS_LIMIT)
