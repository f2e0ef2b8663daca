"""The connections to the agent's socket. grpcio does not expose them, so they are found among our descriptors.

This module works with no descriptor to spare, because it must close connections when they have used up the rest.
"""

import contextlib
import functools
import os
import resource
import socket
import stat
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankmem_agent.ranks.exits import ProcessRef

CREDENTIALS = struct.Struct("iII")  # PID, uid and gid, as the kernel gives them for a unix socket
_SHARE_OF_DESCRIPTORS = 4  # a user may take one in this many; each rank also needs a pidfd


@dataclass
class Connection:
    descriptor: int
    inode: int
    peer_name: bytes
    uid: int
    process: ProcessRef | None  # None: in a PID namespace that we cannot see
    name_is_used: bool = False  # `peer_name` has identified a call, which it may do only once


_by_inode: dict[int, Connection | None] = {}  # the oldest first; None for a socket of another kind


def open_connections() -> list[Connection]:
    """The oldest first."""
    inodes = {inode: descriptor for descriptor in _descriptors() if (inode := _socket_inode(descriptor))}
    for inode in _by_inode.keys() - inodes.keys():
        del _by_inode[inode]
    if len(inodes) > len(_by_inode):
        process_of = functools.cache(ProcessRef)  # a flood of connections usually comes from one process
        for inode, descriptor in inodes.items():
            if inode not in _by_inode:
                _by_inode[inode] = _examine(descriptor, inode, process_of)
    return [connection for connection in _by_inode.values() if connection]


def connection_limit(wanted: int) -> int:
    return min(wanted, _descriptor_limit() // _SHARE_OF_DESCRIPTORS)


def shed(limit: int) -> list[int]:
    """Hangs up on each user's newest connections beyond `limit`, and returns the uid of each."""
    connections = open_connections()
    if len(connections) <= limit:
        return []
    counts: Counter[int] = Counter()
    uids = []
    for connection in connections:
        counts[connection.uid] += 1
        if counts[connection.uid] > limit and _socket_inode(connection.descriptor) == connection.inode:
            with contextlib.suppress(OSError), _borrowed(connection.descriptor) as borrowed:
                borrowed.shutdown(socket.SHUT_RDWR)  # grpcio sees the end, and closes it
            _by_inode[connection.inode] = None
            uids.append(connection.uid)
    return uids


def _examine(descriptor: int, inode: int, process_of: Callable[[int], ProcessRef]) -> Connection | None:
    try:
        with _borrowed(descriptor) as borrowed:
            own_name = borrowed.getsockname()
            if not own_name or not isinstance(own_name, str):  # only a connection accepted on a unix socket has a path
                return None
            peer_name = os.fsencode(borrowed.getpeername())
            pid, uid, _ = CREDENTIALS.unpack(
                borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
            )
    except OSError:
        return None
    if _socket_inode(descriptor) != inode:  # grpcio may close a descriptor, and reuse its number, at any time
        return None
    return Connection(descriptor, inode, peer_name, uid, process_of(pid) if pid else None)


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """A socket object for one of grpcio's descriptors, which is left open."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _descriptors() -> list[int]:
    try:
        return sorted(map(int, os.listdir("/proc/self/fd")))
    except OSError:  # no descriptor is left to list the folder with
        return list(range(_descriptor_limit()))


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _socket_inode(descriptor: int) -> int | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
