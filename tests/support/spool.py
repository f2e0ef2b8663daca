"""What a running agent has on disk."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from rankmem_agent.uplink.spool import Spool


def spooled(data_dir):
    return list(data_dir.glob("spool-*/*.report"))


def has_spooled_an_exit(data_dir, job_id):
    with tempfile.TemporaryDirectory() as copy:  # the agent holds a lock on its own
        for path in spooled(data_dir):
            with contextlib.suppress(FileNotFoundError):  # delivered meanwhile
                shutil.copy(path, copy)
        with contextlib.closing(Spool(Path(copy))) as spool:
            ranks = [rank for report, _ in spool.load() for rank in report.ranks]
    return any(rank.identity.job_id == job_id and rank.HasField("exit") for rank in ranks)
