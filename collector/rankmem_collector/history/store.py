"""Records in the data folder. Every call blocks, and fails only with HistoryError."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rankmem_collector.history import blobs, schema
from rankmem_collector.history.blobs import UnreadableJobError
from rankmem_collector.history.database import DamageError, Database, HistoryError
from rankmem_collector.history.records import Record
from rankmem_collector.history.settings import Retention
from rankmem_core.report.entry import JobEntry

_OWNED = "(:uid IS NULL OR uid = :uid)"


class Store:
    def __init__(
        self,
        folder: Path,
        on_damage: Callable[[str], None],
        migrations: schema.Migrations = schema.MIGRATIONS,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._database = Database(folder, on_damage, migrations)
        self._wall_clock = wall_clock

    def save(self, record: Record, retention: Retention) -> None:
        def work(connection: sqlite3.Connection) -> None:
            _put(connection, record)
            self._prune(connection, retention)

        self._database.write(work)

    def prune(self, retention: Retention) -> None:
        self._database.write(lambda connection: self._prune(connection, retention))

    def forget(self, record_id: str) -> None:
        self._database.write(lambda connection: connection.execute("DELETE FROM jobs WHERE record_id = ?", [record_id]))

    def entries(self, uid: int | None = None, limit: int | None = None) -> tuple[list[JobEntry], str]:
        """The jobs, newest first, and the reason if some cannot be read. With a `uid`, only that user's."""

        def work(connection: sqlite3.Connection) -> list[bytes]:
            query = f"SELECT entry FROM jobs NOT INDEXED WHERE {_OWNED} ORDER BY started_at DESC LIMIT :limit"
            return [blob for (blob,) in connection.execute(query, {"uid": uid, "limit": limit or -1})]

        stored: list[bytes] = self._database.read(work, [])
        entries, problem = [], ""
        for blob in stored:
            try:
                entries.append(blobs.unpack_entry(blob, self._wall_clock()))
            except UnreadableJobError as error:
                problem = f"cannot list a job in {self._database.path}: {error}"
        return entries, problem

    def get(self, record_id: str, uid: int | None = None) -> Record | None:
        def work(connection: sqlite3.Connection) -> Record | None:
            record = _get(connection, record_id, with_timeline=True)
            # SQLite does not notice a damaged index. It just finds nothing.
            scan = "SELECT 1 FROM jobs NOT INDEXED WHERE record_id = ?"
            if record is None and connection.execute(scan, [record_id]).fetchone():
                raise DamageError("its index does not match its jobs")
            return record

        try:
            record = self._database.read(work, None)
        except UnreadableJobError as error:
            raise HistoryError(f"cannot read job {record_id} in {self._database.path}: {error}") from None
        return record.seen_at(self._wall_clock()) if record and uid in (None, record.uid) else None

    def completed(self, records: Sequence[Record], *, with_timeline: bool) -> list[Record]:
        """Each of `records`, with whatever is stored of the same run."""

        def work(connection: sqlite3.Connection) -> list[Record]:
            return [record.after(_earlier(connection, record, with_timeline)) for record in records]

        return self._database.read(work, list(records))

    def _prune(self, connection: sqlite3.Connection, retention: Retention) -> None:
        """The columns of age and size have no checksum, so a job with doubtful ones is neither counted nor deleted."""
        now = self._wall_clock()
        [(file_bytes,)] = connection.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        plausible = "typeof(as_of) = 'real' AND size_bytes BETWEEN 0 AND ?"
        query = f"SELECT rowid, as_of, size_bytes FROM jobs WHERE {plausible} ORDER BY as_of DESC"
        total_bytes = 0
        for newer, (rowid, as_of, size_bytes) in enumerate(connection.execute(query, [file_bytes]).fetchall()):
            total_bytes += size_bytes
            is_too_much = newer >= retention.jobs or (newer and total_bytes > retention.size_bytes)
            if is_too_much or as_of < now - retention.days * 86400:
                row = connection.execute("SELECT entry FROM jobs WHERE rowid = ?", [rowid]).fetchone()
                if row is None:
                    raise DamageError("its index does not match its jobs")
                with contextlib.suppress(UnreadableJobError):
                    if blobs.unpack_entry(row[0], now).as_of != as_of:
                        continue
                connection.execute("DELETE FROM jobs WHERE rowid = ?", [rowid])


def _get(connection: sqlite3.Connection, record_id: str, with_timeline: bool) -> Record | None:
    columns = "record, timeline" if with_timeline else "record"
    row = connection.execute(f"SELECT {columns} FROM jobs WHERE record_id = ?", [record_id]).fetchone()
    if row is None:
        return None
    record = blobs.unpack_record(*row)
    if record.record_id != record_id:
        raise DamageError("its index points to the wrong job")
    return record


def _earlier(connection: sqlite3.Connection, record: Record, with_timeline: bool) -> Record | None:
    """What is stored of the same run, if it can be read."""
    query = "SELECT record_id, links FROM jobs WHERE stem = ? AND uid IS ?"
    rows = connection.execute(query, [record.job.base_id, record.uid])
    linked = [record_id for record_id, links in rows if not record.links.isdisjoint(str(links).split())]
    for record_id in dict.fromkeys([record.record_id, *linked]):
        with contextlib.suppress(UnreadableJobError):
            if earlier := _get(connection, record_id, with_timeline):
                return earlier
    return None


def _put(connection: sqlite3.Connection, record: Record) -> None:
    record = record.after(_earlier(connection, record, with_timeline=True))
    packed, links = blobs.pack(record), " ".join(sorted(record.links))
    row = {
        "record_id": record.record_id,
        "uid": record.uid,
        "stem": record.job.base_id,
        "started_at": record.job.started_at or record.as_of,
        "as_of": record.as_of,
        "size_bytes": sum(map(len, packed.values())) + len(links),
        "links": links,
        **packed,
    }
    connection.execute(f"REPLACE INTO jobs ({', '.join(row)}) VALUES ({', '.join(f':{name}' for name in row)})", row)
