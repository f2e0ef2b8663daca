"""A client's side of the agent's unix socket."""

import hashlib
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

PROOF_KEY = "rankmem-proof"
GREETING_SECONDS = 5.0  # long, so that a busy agent is not taken for absent; only a frozen one takes all of it
_HTTP2_OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def answers(path: str, timeout_seconds: float = GREETING_SECONDS) -> bool:
    """Whether a server replies there. A frozen one still accepts connections, so this waits for its first byte."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            _greet(connection, path, timeout_seconds)
        except OSError:
            return False
    return True


def proof_name(secret: str) -> bytes:
    # Abstract names are listed in /proc/net/unix, so the name is a digest and only the secret proves anything.
    return b"\0rankmem-proof-" + hashlib.sha256(secret.encode()).hexdigest()[:40].encode()


@contextmanager
def proof_of_identity(path: str, timeout_seconds: float = GREETING_SECONDS) -> Iterator[list[tuple[str, str]]]:
    """Yields call metadata from which the agent can tell the caller's uid.

    A gRPC library cannot name its own socket, so a named one is held open beside it, and the metadata points to that.
    """
    secret = secrets.token_hex(16)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.bind(proof_name(secret))
        _greet(connection, path, timeout_seconds)
        yield [(PROOF_KEY, secret)]


def _greet(connection: socket.socket, path: str, timeout_seconds: float) -> None:
    connection.settimeout(timeout_seconds)
    connection.connect(path)
    connection.sendall(_HTTP2_OPENING)
    if not connection.recv(4096):
        raise ConnectionResetError("the server hung up")
