"""The database's format: each version is the statements that lead to it from the one before."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from torch_autosched.lowering.errors import AutoschedError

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
)
FORMAT_VERSION = len(_MIGRATIONS)


class DatabaseError(AutoschedError):
    """The database cannot be opened, read or written."""


def is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def bring_up_to_date(connection: sqlite3.Connection, path: Path) -> None:
    """In one transaction, which the caller commits."""
    if _version(connection, path) < FORMAT_VERSION:
        connection.execute("BEGIN IMMEDIATE")
        for statements in _MIGRATIONS[_version(connection, path) :]:  # again, as another process may have been first
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _version(connection: sqlite3.Connection, path: Path) -> int:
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
