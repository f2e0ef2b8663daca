"""The file that `--report` names."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from rankmem_proto.address import SetupError

if TYPE_CHECKING:  # `run` loads this module before its job starts
    from rankmem_core.report.job import JobReport


def check(path: Path) -> None:
    """Fails before the job starts, not after it has run for a day."""
    try:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(path.stat().st_mode):
                raise SetupError(f"cannot write to {path}: it is a folder")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise SetupError(f"cannot write to {path}: {error.strerror}") from None


def is_page(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".html", ".htm")


def write(path: Path, jobs: list["JobReport"]) -> None:
    """An earlier report is replaced whole or not at all."""
    if is_page(path):
        from rankmem_collector.web.one_file import one_file

        text = one_file(jobs)
    else:
        from rankmem_core.report.codec import indented_json

        text = indented_json({"jobs": jobs}) + "\n"
    target = path if _is_stream(path) else path.resolve()
    draft = target if _is_stream(path) else target.with_name(f".rankmem-{os.getpid()}.tmp")
    try:
        with draft.open("a" if draft is target else "w", encoding="utf-8") as file:
            file.write(text)
        if draft is not target:
            draft.replace(target)
    except OSError as error:
        if draft is not target:
            draft.unlink(missing_ok=True)
        raise SetupError(f"cannot write the report to {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which must be written to and not replaced."""
    return path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")))
