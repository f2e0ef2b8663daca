"""The kernel's files that are read every cycle. psutil and pathlib cost several times what the kernel does."""

import os
from collections import defaultdict
from pathlib import Path

STATE, PARENT, THREADS, STARTED, RESIDENT_PAGES, WAIT_STATUS = 0, 1, 17, 19, 21, 49  # in what `stat` returns
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def read(path: str | Path) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while part := os.read(descriptor, 16384):
            content += part
        return content
    finally:
        os.close(descriptor)


def stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the command, or none if it cannot be read."""
    try:
        return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except OSError:
        return []


class ProcessTree:
    """A node has thousands of processes, so each is asked for its parent only once, and again if that has gone."""

    def __init__(self) -> None:
        self._parents: dict[tuple[int, int], int] = {}  # by PID and inode, which tells a PID's owners apart

    def children(self) -> dict[int, list[int]]:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        known, self._parents = self._parents, {}
        children = defaultdict(list)
        for process in inodes.items():
            parent = known.get(process)
            if parent not in inodes and (fields := stat(process[0])):
                parent = int(fields[PARENT])
            if parent is not None:
                self._parents[process] = parent
                children[parent].append(process[0])
        return children
