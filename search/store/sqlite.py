"""Every measurement, in one SQLite file, keyed by task and target."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple
from pathlib import Path

import numpy as np

from torch_autosched.lowering.backends.registry import target_of_key
from torch_autosched.lowering.cache import cache_folder
from torch_autosched.lowering.errors import AutoschedError, ScheduleError
from torch_autosched.lowering.ir.serialize import program_from_json, program_to_json
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.ir.target import SIMULATED, is_simulated
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.store.interface import Sample, Store
from torch_autosched.search.store.records import Record, Verdict, Winner
from torch_autosched.search.store.schema import (
    FORMAT_VERSION,
    bring_up_to_date,
    explained,
    format_version,
    require_own_log,
    require_whole,
)
from torch_autosched.search.store.similarity import distance, likeness
from torch_autosched.search.store.trials import GENERATED
from torch_autosched.search.store.trials_in_sqlite import TrialsInSqlite
from torch_autosched.search.targets.features import FEATURE_SET
from torch_autosched.search.task import Task

_BUSY_S, _LONGEST_WAIT_S = 0.5, 600
_FEATURE = np.dtype("<f4")
_TRIAL = """task, target, source, trace, fingerprint, time_us, elapsed_s, error, feature_set, features, measured_at,
    predicted_us, versions"""
_IS_WANTED = f"(:with_simulated OR NOT instr(target, '/{SIMULATED}'))"
_ABSORBING = (
    *(f"INSERT OR IGNORE INTO {table} SELECT * FROM other.{table}" for table in ("tasks", "verdicts")),
    f"INSERT OR IGNORE INTO uses SELECT * FROM other.uses WHERE {_IS_WANTED}",
    f"""INSERT INTO measurements ({_TRIAL}) SELECT {_TRIAL} FROM other.measurements AS theirs
        WHERE {_IS_WANTED} AND NOT EXISTS (
        SELECT 1 FROM main.measurements WHERE task = theirs.task AND target = theirs.target
        AND source = theirs.source AND time_us IS theirs.time_us AND trace IS theirs.trace) ORDER BY id""",
    f"""INSERT INTO winners SELECT * FROM other.winners WHERE {_IS_WANTED} ON CONFLICT (task, target) DO UPDATE SET
        source = excluded.source, trace = excluded.trace, time_us = excluded.time_us, default_us = excluded.default_us,
        library_us = excluded.library_us, noise = excluded.noise WHERE excluded.time_us < time_us""",
    # Trials that either side's comparison has turned down must not count as unseen.
    """UPDATE winners SET records = (
        SELECT count(*) FROM main.measurements WHERE task = winners.task AND target = winners.target)
        WHERE (task, target) IN (SELECT task, target FROM other.winners)""",
    f"INSERT OR IGNORE INTO config_trials SELECT * FROM other.config_trials WHERE {_IS_WANTED}",
    f"""INSERT INTO config_winners SELECT * FROM other.config_winners WHERE {_IS_WANTED} ON CONFLICT DO UPDATE SET
        config = excluded.config, time_us = excluded.time_us, trials = excluded.trials, budget_s = excluded.budget_s,
        harmful = excluded.harmful, versions = excluded.versions WHERE excluded.time_us < time_us""",
)


def default_database_path() -> Path:
    return cache_folder() / "measurements.sqlite"


class SqliteDatabase(Store):
    """Holds no connection between calls, so threads, forks and other processes can share the file."""

    keeps_samples = True

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = default_database_path() if path is None else Path(path).expanduser().absolute()
        self._is_checked = False
        require_own_log(self.path)
        with self._transaction() as connection:
            is_current = format_version(connection, self.path) == FORMAT_VERSION
        if not is_current:
            with self._transaction(writes=True) as connection:
                bring_up_to_date(connection, self.path)

    @contextmanager
    def _transaction(self, writes: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=_BUSY_S)) as connection, connection:
                _begin(connection, writes)
                if writes and not self._is_checked:
                    require_whole(connection, self.path)
                    self._is_checked = True
                yield connection
        except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
            raise explained(error, self.path) from error

    def _write(self, task: Task, statement: str, *values: object) -> None:
        program, (family, extents) = json.dumps(program_to_json(task.program)), likeness(task.program)
        description = task.key, task.name, program, json.dumps(task.weights), family, json.dumps(extents)
        with self._transaction(writes=True) as connection:
            connection.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?, ?, ?, ?, ?)", description)
            connection.execute(statement, (*task.identity, *values))

    def add(self, task: Task, record: Record) -> None:
        result = record.measurement
        self._write(
            task,
            "INSERT INTO measurements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, CURRENT_TIMESTAMP, ?, ?)",
            *(record.source, record.trace_json, record.fingerprint, result.time_us, result.elapsed_s, result.error),
            *(
                (None, None)
                if record.features is None
                else (FEATURE_SET, np.array(record.features, _FEATURE).tobytes())
            ),
            *(record.predicted_us, json.dumps(record.versions)),
        )

    @contextmanager
    def history(self, task: Task) -> Iterator[TrialsInSqlite]:
        with self._transaction() as connection:
            yield TrialsInSqlite(connection, task.identity)

    def records(self, task: Task) -> list[Record]:
        with self.history(task) as history:
            return history.all()

    def latest_by_any_process(self, task: Task, fingerprint: str) -> Record | None:
        with self.history(task) as history:
            return history.latest(fingerprint)

    def best(self, task: Task) -> Record | None:
        """The fastest trial of a generated kernel that has not failed since."""
        with self.history(task) as history:
            return history.fastest(*GENERATED)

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

    def winners_elsewhere(self, task: Task) -> list[tuple[str, Winner]]:
        with self._transaction() as connection:
            rows = connection.execute(
                "SELECT target, source, trace, time_us, default_us, library_us, noise FROM winners "
                "WHERE task = ? AND target != ? AND target LIKE ? ORDER BY rowid DESC",
                (*task.identity, f"{task.target.kind}/%"),
            ).fetchall()
        rows, found = [row for row in rows if not is_simulated(row[0]) or is_simulated(task.target.key)], []
        for target, source, trace, *times in sorted(rows, key=lambda row: -task.target.likeness(row[0])):
            with suppress(ScheduleError):  # it uses a primitive that this process has not registered
                found.append((target, Winner(source, Trace.from_json(trace), *times)))
        return found

    def add_use(self, task: Task, library: bool, least_us: float | None = None) -> None:
        self._write(
            task,
            "INSERT INTO uses VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (task, target) DO UPDATE SET "
            "ops = excluded.ops, count = excluded.count, library = excluded.library, "
            "least_us = coalesce(excluded.least_us, least_us)",
            *(json.dumps(task.ops), task.count, library, least_us),
        )

    def least_us(self, task: Task) -> float | None:
        with self._transaction() as connection:
            row = connection.execute(
                "SELECT least_us FROM uses WHERE task = ? AND target = ?", task.identity
            ).fetchone()
        return row[0] if row else None

    def uses(self) -> list[tuple[Task, bool]]:
        """Each task of `add_use`, rebuilt from its stored computation, and whether the library competed."""
        query = "SELECT program, weights, target, ops, count, library FROM uses JOIN tasks ON task = key"
        with self._transaction() as connection:
            rows = connection.execute(query).fetchall()
        found = []
        for text, weights, target, ops, count, library in rows:
            program = program_from_json(json.loads(text))
            described = program, target_of_key(target), Signature.of(program.inputs), tuple(json.loads(ops)), count
            found.append((Task(*described, _absent_library, tuple(json.loads(weights))), bool(library)))
        return found

    def absorb(self, other: SqliteDatabase, with_simulated: bool = False) -> None:
        """Gain the other's trials, and its winners where they are faster."""
        if other.path.samefile(self.path):
            return
        with self._transaction(writes=True) as connection:
            connection.execute(f"PRAGMA busy_timeout = {1000 * _LONGEST_WAIT_S}")  # for the other's writers
            connection.execute("ATTACH ? AS other", (str(other.path),))
            for statement in _ABSORBING:
                connection.execute(statement, {"with_simulated": with_simulated})

    def samples(self, target: str, tasks: Sequence[str], count: int) -> list[Sample]:
        latest = "id IN (SELECT id FROM measurements WHERE target = :target AND {} ORDER BY id DESC LIMIT :count)"
        chosen = " OR ".join(
            map(latest.format, ["feature_set = :features", "task IN (SELECT value FROM json_each(:tasks))"])
        )
        query = (
            f"SELECT task, features, time_us FROM measurements WHERE ({chosen}) AND feature_set = :features ORDER BY id"
        )
        values = {"target": target, "features": FEATURE_SET, "count": count, "tasks": json.dumps(tasks)}
        with self._transaction() as connection:
            rows = connection.execute(query, values).fetchall()
        return [(task, np.frombuffer(features, _FEATURE).tolist(), time_us) for task, features, time_us in rows]

    def similar(self, task: Task, count: int) -> list[Trace]:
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
        with self._transaction(writes=True) as connection:
            connection.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", (model, *astuple(verdict)))

    def verdict(self, model: str) -> Verdict | None:
        with self._transaction() as connection:
            row = connection.execute("SELECT original_us, tuned_us FROM verdicts WHERE model = ?", (model,)).fetchone()
        return None if row is None else Verdict(*row)

    def verdicts(self) -> dict[str, Verdict]:
        with self._transaction() as connection:
            return {model: Verdict(*times) for model, *times in connection.execute("SELECT * FROM verdicts")}


def _begin(connection: sqlite3.Connection, writes: bool) -> None:
    """Take every lock that will be needed. SQLite waits only briefly each time, since Ctrl-C cannot interrupt it."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while True:
        try:
            connection.execute("BEGIN EXCLUSIVE" if writes else "BEGIN")
            connection.execute("PRAGMA schema_version")
            return
        except sqlite3.OperationalError as error:
            connection.rollback()
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise


def _absent_library(*inputs: object) -> None:
    raise AutoschedError("a task that was read from a database cannot call PyTorch's kernels")
