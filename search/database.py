"""Every measurement, in one SQLite file, keyed by task and target."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from torch_autosched.lowering.cache import cache_folder
from torch_autosched.lowering.errors import AutoschedError, ScheduleError
from torch_autosched.lowering.ir.serialize import program_to_json
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.features import FEATURE_SET
from torch_autosched.search.similarity import distance, likeness
from torch_autosched.search.task import Task

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"tAsc")
_SCHEMA = (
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
)
_FEATURE = np.dtype("<f4")


class DatabaseError(AutoschedError):
    """The database cannot be opened, read or written."""


@dataclass(frozen=True)
class Record:
    """One trial. `source` is "default", "search" or "library"; a library call has no trace."""

    source: str
    trace_json: str | None
    fingerprint: str | None
    measurement: Measurement
    features: Sequence[float] | None = field(default=None, compare=False, repr=False)  # for later runs to learn from

    @property
    def trace(self) -> Trace | None:
        return None if self.trace_json is None else Trace.from_json(self.trace_json)


@dataclass(frozen=True)
class Winner:
    """The best generated kernel of a task, with its rivals' times from the same comparison.

    `noise` is the relative standard error of its ratio to the library. `records` counts the task's trials until then.
    """

    source: str
    trace: Trace
    time_us: float
    default_us: float | None
    library_us: float | None
    noise: float = 0.0
    records: int | None = None


@dataclass(frozen=True)
class Verdict:
    """A whole model's times, from one comparison."""

    original_us: float
    tuned_us: float

    @property
    def keeps_original(self) -> bool:
        return self.original_us <= self.tuned_us


class Database(Protocol):
    def add(self, task: Task, record: Record) -> None: ...

    def records(self, task: Task) -> list[Record]:
        """All trials of the task on its target, oldest first."""

    def set_winner(self, task: Task, winner: Winner) -> None: ...

    def winner(self, task: Task) -> Winner | None: ...


def fastest_first(records: Sequence[Record]) -> list[Record]:
    """The generated kernels that passed the accuracy check."""
    passed = [r for r in records if r.trace_json is not None and r.measurement.time_us is not None]
    return sorted(passed, key=lambda record: record.measurement.time_us or 0)


class SqliteDatabase:
    """Holds no connection between calls, so threads, forks and other processes can share the file."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = cache_folder() / "measurements.sqlite" if path is None else Path(path).expanduser().absolute()
        with self._transaction() as connection:
            if self._is_new(connection):
                connection.execute("BEGIN IMMEDIATE")
            if self._is_new(connection):  # still, now that no other process can be creating it
                for statement in _SCHEMA:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, objects = connection.execute(query).fetchone()
        if (application, version, objects) == (0, 0, 0):
            return True
        if application != _APPLICATION_ID:
            raise DatabaseError(f"{self.path} is another program's database; it was left untouched")
        if version > FORMAT_VERSION:
            raise DatabaseError(
                f"{self.path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade torch-autosched"
            )
        return False

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(f"cannot use the database {self.path}: {error}") from error

    def _write(self, task: Task, statement: str, *values: object) -> None:
        program, (family, extents) = json.dumps(program_to_json(task.program)), likeness(task.program)
        description = task.key, task.name, program, json.dumps(task.weights), family, json.dumps(extents)
        with self._transaction() as connection:
            connection.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?, ?, ?, ?, ?)", description)
            connection.execute(statement, (*task.identity, *values))

    def add(self, task: Task, record: Record) -> None:
        result = record.measurement
        self._write(
            task,
            "INSERT INTO measurements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, CURRENT_TIMESTAMP)",
            *(record.source, record.trace_json, record.fingerprint, result.time_us, result.elapsed_s, result.error),
            *(
                (None, None)
                if record.features is None
                else (FEATURE_SET, np.array(record.features, _FEATURE).tobytes())
            ),
        )

    def records(self, task: Task) -> list[Record]:
        with self._transaction() as connection:
            rows = connection.execute(
                "SELECT source, trace, fingerprint, time_us, elapsed_s, error FROM measurements "
                "WHERE task = ? AND target = ? ORDER BY id",
                task.identity,
            ).fetchall()
        return [
            Record(source, trace, fingerprint, Measurement(*result)) for source, trace, fingerprint, *result in rows
        ]

    def set_winner(self, task: Task, winner: Winner) -> None:
        self._write(
            task,
            "INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(winner.source, json.dumps(winner.trace.as_json()), winner.time_us, winner.default_us, winner.library_us),
            *(winner.noise, winner.records),
        )

    def winner(self, task: Task) -> Winner | None:
        with self._transaction() as connection:
            row = connection.execute(
                "SELECT source, trace, time_us, default_us, library_us, noise, records FROM winners "
                "WHERE task = ? AND target = ?",
                task.identity,
            ).fetchone()
        return None if row is None else Winner(row[0], Trace.from_json(row[1]), *row[2:])

    def samples(self, target: str, tasks: Sequence[str], count: int) -> list[tuple[str, list[float], float | None]]:
        """Task, features and time of the latest `count` trials on the target, and of as many on these tasks."""
        latest = (
            "SELECT * FROM (SELECT id, task, features, time_us FROM measurements "
            "WHERE target = :target AND feature_set = :features {} ORDER BY id DESC LIMIT :count)"
        )
        own = latest.format("AND task IN (SELECT value FROM json_each(:tasks))")
        values = {"target": target, "features": FEATURE_SET, "count": count, "tasks": json.dumps(tasks)}
        with self._transaction() as connection:
            rows = connection.execute(f"{latest.format('')} UNION {own} ORDER BY id", values).fetchall()
        return [(task, np.frombuffer(features, _FEATURE).tolist(), time_us) for _, task, features, time_us in rows]

    def similar(self, task: Task, count: int) -> list[Trace]:
        """The fastest searched trace of each of the tasks that are nearest to this one, on its target."""
        (family, extents), traces = likeness(task.program), []
        with self._transaction() as connection:
            others = connection.execute(
                "SELECT key, extents FROM tasks WHERE family = ? AND key != ?", (family, task.key)
            )
            for key, _ in sorted(others, key=lambda row: distance(extents, json.loads(row[1]))):
                best = connection.execute(
                    "SELECT trace FROM measurements WHERE task = ? AND target = ? AND time_us > 0 "
                    "AND source = 'search' ORDER BY time_us LIMIT 1",
                    (key, task.target.key),
                )
                with suppress(ScheduleError):  # it uses a primitive that this process has not registered
                    traces += [Trace.from_json(text) for (text,) in best]
                if len(traces) == count:
                    break
        return traces

    def set_verdict(self, model: str, verdict: Verdict) -> None:
        with self._transaction() as connection:
            connection.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", (model, *astuple(verdict)))

    def verdict(self, model: str) -> Verdict | None:
        with self._transaction() as connection:
            row = connection.execute("SELECT original_us, tuned_us FROM verdicts WHERE model = ?", (model,)).fetchone()
        return None if row is None else Verdict(*row)
