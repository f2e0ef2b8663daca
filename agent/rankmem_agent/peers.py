"""Who is on the other end of the agent's socket. grpcio does not say, so the kernel is asked."""

import functools
import os
import pwd
import socket
import struct
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from rankmem_proto.local_socket import PROOF_KEY, proof_name
from rankmem_proto.v1.observation_pb2 import Peer

_CREDENTIALS = struct.Struct("iII")


def identify(context: Any) -> Peer:
    """The caller's PID and uid, as this host numbers them. Both are left out when they cannot be proven."""
    secret = dict(context.invocation_metadata() or ()).get(PROOF_KEY)
    scheme, _, name = context.peer().partition(":")
    if secret:
        wanted = proof_name(secret)
    elif scheme == "unix-abstract":
        wanted = b"\0" + unquote_to_bytes(name)
    else:
        return Peer()
    found = list(_credentials_of(wanted))
    if len(found) != 1:  # network namespaces let two peers share a name
        return Peer()
    pid, uid, _ = found[0]
    return Peer(pid=pid or None, uid=uid, user=user_name(uid))  # 0: in a PID namespace that we cannot see


@functools.lru_cache(maxsize=4096)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
    except KeyError:
        return str(uid)


def _credentials_of(peer_name: bytes) -> Iterator[tuple[int, int, int]]:
    for entry in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{entry}").startswith("socket:"):
                continue
            # On a copy, since grpcio may close its descriptor, and reuse the number, at any time.
            with socket.fromfd(int(entry), socket.AF_UNIX, socket.SOCK_STREAM) as connection:
                if connection.getpeername() == peer_name:
                    yield _CREDENTIALS.unpack(
                        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                    )
        except OSError:
            continue
