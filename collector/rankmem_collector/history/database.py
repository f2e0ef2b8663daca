"""The SQLite file: private, shared between processes, migrated when old, and set aside when damaged.

It keeps SQLite's rollback journal. A write-ahead log does not work on the network file systems that hold many home
folders, and cannot be read on a full disk. A connection lasts for one piece of work, under a lock on a file beside the
database, so a damaged file can be replaced while others use it.
"""

import contextlib
import fcntl
import os
import shlex
import sqlite3
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from rankmem_collector.history import schema

FILE_NAME = "history.sqlite"
LOCK_SECONDS = 10.0
# SQLite reports these as it does a full disk, though they come from a damaged header or schema.
_SIGNS_OF_DAMAGE = ("unsupported file format", "no such", "has no column", "Could not decode", "already exists")

Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]


class HistoryError(Exception):
    """History cannot be read or written. The message is one line for the user."""


class DamageError(Exception):
    """The file does not hold what was written."""


class _OutdatedError(Exception):
    """The file needs a migration, which only a writer can apply."""


def make_private_folder(folder: Path) -> None:
    """A folder that also serves something else, such as /tmp, keeps its mode. The file is private there too."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    too_open = status.st_mode & 0o077 and status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    if too_open and all(path.name.startswith(FILE_NAME) for path in folder.iterdir()):
        with contextlib.suppress(OSError):  # some file systems have no modes
            folder.chmod(0o700)


class Database:
    def __init__(self, folder: Path, on_damage: Callable[[str], None], migrations: schema.Migrations) -> None:
        self.path = folder / FILE_NAME
        self._on_damage = on_damage
        self._migrations = migrations

    def read(self, work: Work[Result], empty: Result) -> Result:
        with self._explained("read"):
            if not self.path.exists():
                return empty
            try:
                with self._locked(fcntl.LOCK_SH):
                    return self._attempt(work, writing=False)
            except (DamageError, _OutdatedError):
                return self.write(work)

    def write(self, work: Work[Result]) -> Result:
        """All of `work` is one transaction."""
        with self._explained("write to"):
            make_private_folder(self.path.parent)
            with self._locked(fcntl.LOCK_EX):
                try:
                    return self._attempt(work, writing=True)
                except DamageError as damage:
                    self._set_aside(str(damage))
                    return self._attempt(work, writing=True)

    def _attempt(self, work: Work[Result], *, writing: bool) -> Result:
        if writing:
            _make_private_file(self.path)
        try:
            connection = sqlite3.connect(self.path, timeout=LOCK_SECONDS, isolation_level=None)
            with contextlib.closing(connection):
                version = schema.version_of(connection)
                self._refuse_newer(version)
                if version < len(self._migrations):
                    if not writing:
                        raise _OutdatedError
                    schema.migrate(connection, self._migrations)
                with connection:
                    connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                    return work(connection)
        except UnicodeDecodeError:  # SQLite's message quotes the damaged schema
            raise DamageError("its schema is malformed") from None
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError or any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
                raise DamageError(str(error)) from None
            raise

    def _refuse_newer(self, version: int) -> None:
        if version > len(self._migrations):
            raise HistoryError(
                f"{self.path} is from a newer rankmem (version {version}; this one reads up to "
                f"{len(self._migrations)}) and is left as it is; upgrade rankmem, or choose another --data-dir"
            )

    def _set_aside(self, reason: str) -> None:
        self._refuse_newer(schema.version_in_header(self.path))
        aside = self._beside(f".damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
        for suffix in ("-journal", "-wal", "-shm", ""):  # SQLite would apply a journal that stayed to the new file
            with contextlib.suppress(FileNotFoundError):
                self._beside(suffix).rename(f"{aside}{suffix}")
        self._on_damage(
            f"{self.path} was damaged ({reason}), so history starts afresh. The file is kept whole, and "
            f"`sqlite3 {shlex.quote(str(aside))} .recover | sqlite3 DIR/{FILE_NAME}` copies what is left of its jobs "
            "to a new --data-dir DIR, if your sqlite3 was built with .recover"
        )

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                access = os.O_RDWR if mode == fcntl.LOCK_EX else os.O_RDONLY
                descriptor = os.open(self._beside(".lock"), access | os.O_CREAT, 0o600)
            except OSError:
                if mode == fcntl.LOCK_EX:
                    raise
            else:  # a copy in a read-only folder needs no lock
                stack.callback(os.close, descriptor)
                _wait_for_lock(descriptor, mode)
            yield

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, DamageError) as error:
            reason = "its folder is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", None)
            raise HistoryError(f"cannot {verb} {self.path}: {reason or error}") from None

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(FILE_NAME + suffix)


def _make_private_file(path: Path) -> None:
    """SQLite gives a journal the mode of its database."""
    if not path.exists():
        path.touch(mode=0o600)
    elif path.stat().st_mode & 0o077:
        with contextlib.suppress(OSError):
            path.chmod(path.stat().st_mode & 0o700)


def _wait_for_lock(descriptor: int, mode: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another process has kept it locked") from None
            time.sleep(0.005)
