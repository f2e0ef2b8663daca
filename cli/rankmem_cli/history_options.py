"""The flags of the commands that write history."""

import errno
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankmem_cli import options
from rankmem_collector.history.settings import HistorySettings, Retention

_MIB = 1 << 20
_LIMITS = {
    "--keep-days": (Retention.days, "Days for which history keeps a job."),
    "--keep-jobs": (Retention.jobs, "The most jobs that history keeps."),
    "--keep-mib": (Retention.size_bytes // _MIB, "The most MiB that history's jobs take."),
}


def history_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command one argument for them all, `history`, which is None with --no-history."""

    @functools.wraps(command)
    def with_history(
        *, data_dir: Path, keep_days: int, keep_jobs: int, keep_mib: int, no_history: bool, **others: Any
    ) -> None:
        retention = Retention(keep_days, keep_jobs, keep_mib * _MIB)
        command(history=None if no_history else HistorySettings(data_dir, retention), **others)

    flagged = options.flag("--no-history", is_flag=True, help="Store no jobs.")(with_history)
    for name, (default, text) in reversed(_LIMITS.items()):
        flagged = options.flag(name, type=options.whole_number(1), default=default, show_default=True, help=text)(
            flagged
        )
    return options.data_dir(flagged)


def check_folder(history: HistorySettings | None) -> None:
    """A service refuses a --data-dir that can never work. A full disk is no such case: alerts matter more."""
    from rankmem_collector.history.database import make_private_folder

    if history is None:
        return
    try:
        make_private_folder(history.folder)
        tempfile.TemporaryFile(dir=history.folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            options.writable_folder(history.folder)  # says why not
