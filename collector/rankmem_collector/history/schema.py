"""The file's tables. To change them, add a migration; never edit one that has been released."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path

Migrations = Sequence[Sequence[str]]

# A file of version N has had the first N applied. The column `stem` holds the job's `base_id`.
MIGRATIONS: Migrations = (
    (
        """CREATE TABLE jobs (
            record_id TEXT NOT NULL UNIQUE,
            uid INTEGER,
            stem TEXT NOT NULL,
            started_at REAL NOT NULL,
            as_of REAL NOT NULL,
            size_bytes INTEGER NOT NULL,
            links TEXT NOT NULL,
            entry BLOB NOT NULL,
            record BLOB NOT NULL,
            timeline BLOB NOT NULL
        )""",
        "CREATE INDEX jobs_by_name ON jobs (stem, uid)",
        "CREATE INDEX jobs_by_age ON jobs (as_of, size_bytes)",
    ),
)


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def version_in_header(path: Path) -> int:
    """For a file that SQLite cannot open. 0 if the header is gone too."""
    with path.open("rb") as file:
        header = file.read(64)
    return int.from_bytes(header[60:], "big") if header.startswith(b"SQLite format 3") else 0


def migrate(connection: sqlite3.Connection, migrations: Migrations) -> None:
    """All the missing migrations are applied, or none."""
    if version_of(connection) == 0:
        connection.execute("PRAGMA auto_vacuum = FULL")  # so that retention gives space back
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for statements in migrations[version_of(connection) :]:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(migrations)}")
