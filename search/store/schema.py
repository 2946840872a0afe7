"""The database's format: each version is the statements that lead to it from the one before."""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from torch_autosched.lowering.errors import MachineError

_APPLICATION_ID = int.from_bytes(b"tAsc")
_MIGRATIONS = (
    (
        """CREATE TABLE tasks (
            key TEXT PRIMARY KEY, name TEXT NOT NULL, program TEXT NOT NULL, weights TEXT NOT NULL,
            family TEXT NOT NULL, extents TEXT NOT NULL)""",
        """CREATE TABLE measurements (
            id INTEGER PRIMARY KEY, task TEXT NOT NULL REFERENCES tasks, target TEXT NOT NULL, source TEXT NOT NULL,
            trace TEXT, fingerprint TEXT, time_us REAL, elapsed_s REAL NOT NULL, error TEXT,
            feature_set INTEGER, features BLOB, measured_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP)""",
        "CREATE INDEX measurements_by_time ON measurements (task, target, time_us)",
        "CREATE INDEX measurements_by_age ON measurements (target, feature_set)",
        """CREATE TABLE winners (
            task TEXT NOT NULL REFERENCES tasks, target TEXT NOT NULL, source TEXT NOT NULL, trace TEXT NOT NULL,
            time_us REAL NOT NULL, default_us REAL, library_us REAL, noise REAL NOT NULL, records INTEGER,
            PRIMARY KEY (task, target))""",
        "CREATE TABLE verdicts (model TEXT PRIMARY KEY, original_us REAL NOT NULL, tuned_us REAL NOT NULL)",
    ),
    (
        "ALTER TABLE measurements ADD COLUMN predicted_us REAL",
        "ALTER TABLE measurements ADD COLUMN versions TEXT",
        """CREATE TABLE uses (
            task TEXT NOT NULL REFERENCES tasks, target TEXT NOT NULL, ops TEXT NOT NULL, count INTEGER NOT NULL,
            library INTEGER NOT NULL, least_us REAL, PRIMARY KEY (task, target))""",
        """INSERT INTO uses SELECT task, target, '[]', 1, max(source = 'library'), NULL
            FROM measurements GROUP BY task, target""",
    ),
    (
        "DROP INDEX measurements_by_time",
        "CREATE INDEX measurements_in_order ON measurements (task, target)",
        "CREATE INDEX measurements_by_time ON measurements (task, target, source, time_us)",
        "CREATE INDEX measurements_by_code ON measurements (task, target, fingerprint)",
    ),
    (
        """CREATE TABLE config_trials (
            name TEXT NOT NULL, source TEXT NOT NULL, key TEXT NOT NULL, target TEXT NOT NULL, config TEXT NOT NULL,
            time_us REAL, error TEXT, measured_at TEXT NOT NULL, PRIMARY KEY (name, source, key, target, config))""",
        """CREATE TABLE config_winners (
            name TEXT NOT NULL, source TEXT NOT NULL, key TEXT NOT NULL, target TEXT NOT NULL, offer TEXT NOT NULL,
            config TEXT NOT NULL, time_us REAL NOT NULL, trials INTEGER NOT NULL, budget_s REAL,
            harmful TEXT NOT NULL, versions TEXT NOT NULL, PRIMARY KEY (name, source, key, target, offer))""",
    ),
)
FORMAT_VERSION = len(_MIGRATIONS)
_MOST_CHECKED_BYTES = 256 << 20
_ELSEWHERE = "; set the option database, or TORCH_AUTOSCHED_CACHE, to a writable place that has room"
_ADVICE = {
    **dict.fromkeys(
        [sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN], _ELSEWHERE
    ),
    sqlite3.SQLITE_NOTADB: "; it was left untouched",
}


class DatabaseError(MachineError):
    """The database cannot be opened, read or written."""


def is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def explained(error: Exception, path: Path) -> DatabaseError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_CORRUPT or isinstance(error, ValueError):
        return _damaged(path, str(error))
    return DatabaseError(f"cannot use the database {path}: {error}{_ADVICE.get(code, _ELSEWHERE * (not code))}")


def require_own_log(path: Path) -> None:
    """Only a read-only connection leaves another program's write-ahead log as it is."""
    if os.path.exists(f"{path}-wal"):
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            format_version(connection, path)


def require_whole(connection: sqlite3.Connection, path: Path) -> None:
    """Before the first write, which could make any damage worse. In a very large file only what is read is checked."""
    if path.stat().st_size <= _MOST_CHECKED_BYTES:
        (finding,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        if finding != "ok":
            raise _damaged(path, finding.splitlines()[-1])


def _damaged(path: Path, finding: str) -> DatabaseError:
    return DatabaseError(
        f"the database {path} is damaged ({finding}), and was left untouched; "
        "move it away to start afresh, or rescue it with sqlite3's .recover"
    )


def bring_up_to_date(connection: sqlite3.Connection, path: Path) -> None:
    """In the caller's transaction. Another process may have been first."""
    for statements in _MIGRATIONS[format_version(connection, path) :]:
        for statement in statements:
            connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def format_version(connection: sqlite3.Connection, path: Path) -> int:
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, objects = connection.execute(query).fetchone()
    if application != _APPLICATION_ID and (application, version, objects) != (0, 0, 0):
        raise DatabaseError(f"{path} is another program's database; it was left untouched")
    if version > FORMAT_VERSION:
        raise DatabaseError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade torch-autosched"
        )
    return version
