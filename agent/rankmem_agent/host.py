"""Host memory and processes."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankmem_agent import peers, procfs, unprobed
from rankmem_agent.cgroups import Cgroups, kills_in
from rankmem_agent.model.kills import NODE_COUNTER
from rankmem_proto.v1.machine_pb2 import HostMemory
from rankmem_proto.v1.observation_pb2 import HostProcess

CHILDREN_SECONDS = 5.0
CHILDREN_CPU_SHARE = 0.002  # measuring children walks their page tables, so it is done less often where that is slow
COUNTER_SECONDS = 15.0  # a counter of kills is read for this long after the last of its processes has gone


@dataclass
class _Known:
    started: bytes
    constants: HostProcess
    cgroup: str | None
    kill_counters: list[Path]
    own_bytes: int = 0
    children_bytes: int = 0


class HostSource:
    def __init__(self, node: str, cgroups: Cgroups) -> None:
        self._node = node
        self._cgroups = cgroups
        self._known: dict[int, _Known] = {}
        self._tree = procfs.ProcessTree()
        self._children_due = 0.0
        self._counters_until: dict[Path, float] = {}

    def read(self, pids: Iterable[int]) -> tuple[HostMemory, list[HostProcess]]:
        self._known = {pid: known for pid in pids if (known := self._know(pid))}
        if self._known and time.monotonic() >= self._children_due:
            self._measure_children()
        limits = {path: self._cgroups.tightest(path) for path in {k.cgroup for k in self._known.values()} if path}
        processes = []
        for known in self._known.values():
            process = HostProcess(cgroup=limits.get(known.cgroup or ""))
            process.MergeFrom(known.constants)
            if known.own_bytes:  # a dying process reads 0
                process.host_bytes = known.own_bytes + known.children_bytes
            processes.append(process)
        memory = psutil.virtual_memory()
        return HostMemory(limit_bytes=memory.total, available_bytes=memory.available), processes

    def oom_kills(self) -> dict[str, int]:
        """The OOM killer's victims so far: on the node, and in the cgroups of the processes that were read lately."""
        now = time.monotonic()
        wanted = [counter for known in self._known.values() for counter in known.kill_counters]
        self._counters_until = {counter: until for counter, until in self._counters_until.items() if until > now}
        self._counters_until |= dict.fromkeys([*wanted, self._cgroups.node_kill_counter], now + COUNTER_SECONDS)
        counts = {counter: kills_in(counter) for counter in self._counters_until}
        return {self._name(counter): number for counter, number in counts.items() if number is not None}

    def _name(self, counter: Path) -> str:
        return NODE_COUNTER if counter == self._cgroups.node_kill_counter else _short_name(counter)

    def _know(self, pid: int) -> _Known | None:
        known, stat = self._known.get(pid), procfs.stat(pid)
        if not stat:
            return None
        if known is None or known.started != stat[procfs.STARTED]:
            known = self._meet(pid, stat[procfs.STARTED])
        if known is not None:
            known.own_bytes = int(stat[procfs.RESIDENT_PAGES]) * procfs.PAGE_BYTES
        return known

    def _meet(self, pid: int, started: bytes) -> _Known | None:
        try:
            process = psutil.Process(pid)
            uid, cgroup = process.uids().real, self._cgroups.path_of(pid)
            kill_counters = self._cgroups.kill_counters(cgroup)
            constants = HostProcess(
                pid=pid,
                started_at=process.create_time(),
                uid=uid,
                user=peers.user_name(uid),
                command=_command(process),
                ancestors=[parent.pid for parent in process.parents()],
                identity=unprobed.guess_identity(process, cgroup or "", self._node),
                kill_counters=map(self._name, kill_counters),
            )
        except psutil.Error:
            return None
        return _Known(started, constants, cgroup, kill_counters)

    def _measure_children(self) -> None:
        started = time.thread_time()
        children = self._tree.children()
        for pid, known in self._known.items():
            family = [pid]
            for member in family:  # Lightning's first rank is the parent of the others
                family.extend(child for child in children.pop(member, []) if child not in self._known)
            known.children_bytes = sum(map(_own_bytes, family[1:]))
        self._children_due = time.monotonic() + max(
            CHILDREN_SECONDS, (time.thread_time() - started) / CHILDREN_CPU_SHARE
        )


@functools.lru_cache(maxsize=1024)
def _short_name(counter: Path) -> str:
    """Every observation repeats it."""
    return hashlib.blake2s(bytes(counter), digest_size=6).hexdigest()


def _own_bytes(pid: int) -> int:
    """A forked worker shares most of its pages with the rank, and they are counted there."""
    with contextlib.suppress(psutil.Error):
        child = psutil.Process(pid)
        try:
            return child.memory_full_info().uss
        except psutil.AccessDenied:  # another user's: this counts the pages that it shares with the rank again
            memory = child.memory_info()
            return memory.rss - memory.shared
    return 0


def _command(process: psutil.Process) -> str:
    """Arguments can hold secrets, so only the program is kept, with its script if it is Python."""
    words = " ".join(process.cmdline()[:1]).split()[:1] or [process.name()]
    if "python" in os.path.basename(words[0]):
        first = next((word for word in process.cmdline()[1:] if word in ("-c", "-m") or word[:1] != "-"), "")
        words += [first] if first.endswith(".py") else []
    return " ".join(os.path.basename(word) for word in words).encode(errors="replace").decode()[:100]
