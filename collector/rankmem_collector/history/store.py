"""Records in the data folder. Every call blocks, and fails only with HistoryError."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rankmem_collector.history import packing, schema
from rankmem_collector.history.database import Database
from rankmem_collector.history.packing import DamageError
from rankmem_collector.history.records import Document, Record
from rankmem_collector.history.salvage import PAGE_BYTES
from rankmem_collector.history.settings import Retention

_OWNED = "(:uid IS NULL OR uid = :uid)"


class Store:
    def __init__(
        self,
        folder: Path,
        on_damage: Callable[[str], None],
        migrations: schema.Migrations = schema.MIGRATIONS,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._database = Database(folder, _put, on_damage, migrations)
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

    def entries(self, uid: int | None = None, limit: int | None = None) -> list[Document]:
        """Newest first. With a `uid`, only that user's."""

        def work(connection: sqlite3.Connection) -> list[Document]:
            query = f"SELECT entry FROM jobs NOT INDEXED WHERE {_OWNED} ORDER BY started_at DESC LIMIT :limit"
            rows = connection.execute(query, {"uid": uid, "limit": limit or -1}).fetchall()
            return [packing.unpack_entry(entry, self._wall_clock()) for (entry,) in rows]

        return self._database.read(work, [])

    def get(self, record_id: str, uid: int | None = None) -> Record | None:
        def work(connection: sqlite3.Connection) -> Record | None:
            record = _get(connection, record_id, with_timeline=True)
            # SQLite does not notice a damaged index. It just finds nothing.
            scan = "SELECT 1 FROM jobs NOT INDEXED WHERE record_id = ?"
            if record is None and connection.execute(scan, [record_id]).fetchone():
                raise DamageError("its index does not match its jobs")
            return record

        record = self._database.read(work, None)
        return record.seen_at(self._wall_clock()) if record and uid in (None, record.uid) else None

    def completed(self, records: Sequence[Record], *, with_timeline: bool) -> list[Record]:
        """Each of `records`, with whatever is stored of the same run."""

        def work(connection: sqlite3.Connection) -> list[Record]:
            return [record.after(_earlier(connection, record, with_timeline)) for record in records]

        return self._database.read(work, list(records))

    def _prune(self, connection: sqlite3.Connection, retention: Retention) -> None:
        """Ages and sizes have no checksum, so they are checked before any job goes on their word."""
        now = self._wall_clock()
        rows = connection.execute("SELECT rowid, as_of, size_bytes FROM jobs ORDER BY as_of DESC").fetchall()
        file_bytes = connection.execute("PRAGMA page_count").fetchone()[0] * PAGE_BYTES
        total_bytes = 0
        for newer, (rowid, as_of, size_bytes) in enumerate(rows):
            if not (isinstance(as_of, float) and isinstance(size_bytes, int) and total_bytes + size_bytes < file_bytes):
                raise DamageError("a job's age or size is impossible")
            total_bytes += size_bytes
            is_too_much = newer >= retention.jobs or (newer and total_bytes > retention.size_bytes)
            if is_too_much or as_of < now - retention.days * 86400:
                row = connection.execute("SELECT entry FROM jobs WHERE rowid = ?", [rowid]).fetchone()
                if row is None or packing.unpack_entry(row[0], now)["as_of"] != as_of:
                    raise DamageError("a job's age is not the one that was written")
                connection.execute("DELETE FROM jobs WHERE rowid = ?", [rowid])


def _get(connection: sqlite3.Connection, record_id: str, with_timeline: bool) -> Record | None:
    columns = "record, timeline" if with_timeline else "record"
    row = connection.execute(f"SELECT {columns} FROM jobs WHERE record_id = ?", [record_id]).fetchone()
    if row is None:
        return None
    record = packing.unpack_record(row[0])
    if record.record_id != record_id:
        raise DamageError("its index points to the wrong job")
    return packing.with_timeline(record, row[1]) if with_timeline else record


def _earlier(connection: sqlite3.Connection, record: Record, with_timeline: bool) -> Record | None:
    if earlier := _get(connection, record.record_id, with_timeline):
        return earlier
    query = "SELECT record_id, links FROM jobs WHERE stem = ? AND uid IS ?"
    for record_id, links in connection.execute(query, [record.stem, record.uid]).fetchall():
        if not record.links.isdisjoint(str(links).split()):
            return _get(connection, record_id, with_timeline)
    return None


def _put(connection: sqlite3.Connection, record: Record) -> None:
    record = record.after(_earlier(connection, record, with_timeline=True))
    blobs, links = packing.pack(record), " ".join(sorted(record.links))
    row = {
        "record_id": record.record_id,
        "uid": record.uid,
        "stem": record.stem,
        "started_at": record.job.get("started_at") or record.as_of,
        "as_of": record.as_of,
        "size_bytes": sum(map(len, blobs.values())) + len(links),
        "links": links,
        **blobs,
    }
    connection.execute(f"REPLACE INTO jobs ({', '.join(row)}) VALUES ({', '.join(f':{name}' for name in row)})", row)
