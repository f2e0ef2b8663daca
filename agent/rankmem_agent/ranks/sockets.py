"""Binds the agent's two unix sockets, with errors that say what to do. grpcio says little when it cannot bind."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from rankmem_proto.address import SetupError

SOCKET_PATH_LIMIT = 107
SO_PASSRIGHTS = 83  # since Linux 6.16


class FdStore(Protocol):
    """Keeps a socket open, with its unread datagrams, while the agent restarts. systemd has such a store."""

    def kept(self) -> socket.socket | None: ...

    def keep(self, listener: socket.socket) -> None: ...


def path_beside(socket_path: Path) -> Path:
    return Path(f"{socket_path}.oom")


def claim_socket(path: Path) -> None:
    """Makes sure that `path` is free. grpcio would take over a live agent's socket."""
    for each in (path, path_beside(path)):
        if len(os.fsencode(each.absolute())) > SOCKET_PATH_LIMIT:
            raise SetupError(f"cannot listen on {each}: a socket's path has at most {SOCKET_PATH_LIMIT} bytes")
    with socket.socket(socket.AF_UNIX) as trial:
        trial.settimeout(1)
        if trial.connect_ex(str(path)) == 0:
            raise SetupError(f"cannot listen on {path}: another agent is using it")
        _bind(trial, path)
    path.unlink()


@contextlib.contextmanager
def listening(socket_path: Path, fd_store: FdStore | None) -> Iterator[socket.socket]:
    """The exit fallback's socket beside `socket_path`, which the caller has claimed. A stored one is used again."""
    path = path_beside(socket_path).absolute()
    listener = fd_store.kept() if fd_store else None
    with contextlib.ExitStack() as stack:
        if listener is None or not _is_at(stack.enter_context(listener), path):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            with contextlib.suppress(OSError):
                listener.setsockopt(socket.SOL_SOCKET, SO_PASSRIGHTS, 0)
            _bind(listener, path)
            if fd_store:
                fd_store.keep(listener)
            else:
                stack.callback(path.unlink, missing_ok=True)
        listener.setblocking(False)
        yield listener


def _is_at(listener: socket.socket, path: Path) -> bool:
    """Whether a stored socket is still bound to `path`: --socket may have changed, or the file may be gone."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as trial:
        return bool(listener.getsockname() == str(path)) and trial.connect_ex(str(path)) == 0


def _bind(listener: socket.socket, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_socket():
            path.unlink()
        elif path.exists():
            raise SetupError(f"cannot listen on {path}: it exists and is not a socket")
        listener.bind(str(path))
        path.chmod(0o666)  # every user's ranks send; the kernel says who each one is
    except OSError as error:
        raise SetupError(f"cannot listen on {path}: {error.strerror}; choose another with --socket") from None
