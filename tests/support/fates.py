"""Drives programs/fates.py."""

import subprocess

from support.host import PROGRAMS, PYTHON

ATTACH = {"RANKMEM_ATTACH": "1"}


class Fates:
    def __init__(self, host, env=None):
        env = {"PYTHONWARNINGS": "ignore::DeprecationWarning", **ATTACH, **(env or {})}  # torch's threads, at fork
        self.process = host.start(PYTHON, PROGRAMS / "fates.py", env=env, stdin=subprocess.PIPE, text=True)

    def begin(self, job_id):
        print(job_id, file=self.process.stdin, flush=True)

    def begin_and_pause(self, job_id):
        self.begin(job_id)
        self.process.says(f"{job_id} waits")

    def go_on(self):
        self.begin("")

    def status(self, job_id):
        return int(self.process.says(rf"{job_id} ended with (-?\d+)\n")[1])
