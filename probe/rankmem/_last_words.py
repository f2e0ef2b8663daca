"""Leaves an OOM that no agent took on a datagram socket, where the kernel holds it after this process has gone."""

from __future__ import annotations

import contextlib
import socket

SUFFIX = ".oom"


def leave(socket_path: str, messages: list[bytes]) -> None:
    """Never waits: with no such socket, or a full one, the words are lost."""
    datagram = b"".join(len(message).to_bytes(4, "big") + message for message in messages)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)  # the job may have set a default timeout
        sender.sendto(datagram, socket.MSG_NOSIGNAL, socket_path + SUFFIX)
