import contextlib
import secrets
import shutil
import socket

import pytest


def require(*programs):
    """Skips the test, which in CI fails it, unless these system programs are installed."""
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)} (tests/install-programs installs what it can)")


def free_port():
    """Below the range that the kernel hands out, so that nothing else is given it before it is used."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
