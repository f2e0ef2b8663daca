"""Memory limits and the OOM killer's victims, from cgroups v1 and v2."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from rankmem_agent import procfs
from rankmem_proto.v1.machine_pb2 import HostMemory

_NO_LIMIT_BYTES = 1 << 60  # v1 spells "none" as a number near 2**63


@dataclass(frozen=True)
class _Files:
    limit: str
    usage: str
    page_cache: tuple[str, str]


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file"))


class Cgroups:
    def __init__(self, proc: Path = Path("/proc"), mount: Path = Path("/sys/fs/cgroup")) -> None:
        self._proc = proc
        self._mount = mount
        self.node_kill_counter = proc / "vmstat"

    def path_of(self, pid: int) -> str | None:
        """The process's memory cgroup, as a folder."""
        try:
            lines = (self._proc / str(pid) / "cgroup").read_text(errors="replace").splitlines()
        except OSError:
            return None
        paths = {name: path for line in lines for _, names, path in [line.split(":", 2)] for name in names.split(",")}
        if ".." in paths.get("memory", paths.get("", "")).split("/"):
            return None  # outside our cgroup namespace, whose own limits say nothing of it
        if "memory" in paths:
            return str(self._mount / "memory") + paths["memory"]
        return str(self._mount) + paths[""] if "" in paths else None

    def tightest(self, path: str) -> HostMemory | None:
        """Schedulers put the limit on an ancestor, so each is looked at."""
        limits = [memory for folder in _with_ancestors(path, self._mount) if (memory := _read(folder))]
        return min(limits, key=lambda memory: memory.available_bytes, default=None)

    def kill_counters(self, path: str | None) -> list[Path]:
        """The files that would count the OOM killer's ending a process in this cgroup, the narrowest first.

        The cgroup may be removed along with its victim. v2 counts it in the ancestors too; v1 only for the whole node.
        """
        folders = _with_ancestors(path, self._mount) if path else []
        files = [folder / "memory.oom_control" for folder in folders[:1]]
        files += [folder / "memory.events" for folder in folders]
        return [file for file in (*files, self.node_kill_counter) if kills_in(file) is not None]


@functools.lru_cache(maxsize=1024)
def _with_ancestors(path: str, mount: Path) -> list[Path]:
    return [folder for folder in (Path(path), *Path(path).parents) if folder.is_relative_to(mount)]


def kills_in(counter: Path) -> int | None:
    try:
        found = re.search(rb"\noom_kill (\d+)", b"\n" + procfs.read(counter))
    except OSError:
        return None
    return int(found[1]) if found else None


def _read(folder: Path) -> HostMemory | None:
    for files in (_V2, _V1):
        try:
            limit = procfs.read(f"{folder}/{files.limit}").strip()
            if limit == b"max" or int(limit) >= _NO_LIMIT_BYTES:
                return None
            usage_bytes = int(procfs.read(f"{folder}/{files.usage}"))
            stat = dict(line.split()[:2] for line in procfs.read(f"{folder}/memory.stat").decode().splitlines())
            needed_bytes = max(0, usage_bytes - sum(int(stat.get(name, 0)) for name in files.page_cache))
        except (OSError, ValueError):
            continue
        return HostMemory(limit_bytes=int(limit), available_bytes=max(0, int(limit) - needed_bytes))
    return None
