"""The host memory of a rank's workers, as an agent of the same user and of another measures it."""

import contextlib
import subprocess

import pytest

from rankmem_agent.host.workers import Workers
from support.host import PYTHON
from support.raw_rank import as_user

MIB = 1 << 20
FORKS = """
import mmap, os, signal, sys
data = bytearray(b"x") * (200 << 20)
shared = mmap.mmap(-1, 100 << 20)
shared.write(data[: 100 << 20])
for worker in range(4):
    if not os.fork():
        shared.find(b"y", 0)
        own = bytearray(b"x") * ((50 << 20) * (worker == 0))
        os.write(1, b"forked\\n")
        signal.pause()
if not os.fork():
    os.execv(sys.executable, ["python", "-c", "own = b'x' * (80 << 20); print('spawned', flush=True); input()"])
signal.pause()
"""


@pytest.mark.parametrize("uid", [None, 60001], ids=["same user", "another user"])
def test_pages_shared_with_the_rank_are_not_counted_again_and_a_workers_own_are(bare_host, uid):
    rank = bare_host.start(PYTHON, "-c", FORKS, stdin=subprocess.PIPE)
    rank.says(r"(?s)(forked.*){4}")
    rank.says("spawned")
    with as_user(uid) if uid else contextlib.nullcontext():
        measured = Workers().measure([rank.pid])
    assert measured[rank.pid] / MIB == pytest.approx(50 + 80 + 10, abs=15)
