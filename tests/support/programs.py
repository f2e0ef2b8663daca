import shutil
import socket

import pytest


def require(*programs):
    """Skips the test, which in CI fails it, unless these system programs are installed."""
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)} (tests/install-programs installs what it can)")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
