"""A task's `Trials`, looked up through the database's indexes."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Mapping
from math import inf

from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.store.records import Record

_OWN = "FROM measurements WHERE task = :task AND target = :target"
_STANDS = """(fingerprint IS NULL OR (SELECT later.time_us FROM measurements AS later
    WHERE later.task = :task AND later.target = :target AND later.fingerprint = measurements.fingerprint
    ORDER BY later.id DESC LIMIT 1) IS NOT NULL)"""


class TrialsInSqlite:
    def __init__(self, connection: sqlite3.Connection, identity: tuple[str, str]) -> None:
        self._connection, self._own = connection, dict(zip(("task", "target"), identity))

    def _select(self, columns: str, condition: str = "", **values: object) -> sqlite3.Cursor:
        return self._connection.execute(f"SELECT {columns} {_OWN} {condition}", self._own | values)

    def _records(self, condition: str, **values: object) -> Iterator[Record]:
        columns = "source, trace, fingerprint, time_us, elapsed_s, error, predicted_us, versions"
        for source, trace, fingerprint, *result, predicted_us, versions in self._select(columns, condition, **values):
            yield Record(
                source, trace, fingerprint, Measurement(*result), None, predicted_us, json.loads(versions or "{}")
            )

    def all(self) -> list[Record]:
        return list(self._records("ORDER BY id"))

    def __len__(self) -> int:
        return self._select("count(*)").fetchone()[0]

    def fastest(self, *sources: str, since: int = 0, under_us: float = inf) -> Record | None:
        if not (first := self._select("id", "ORDER BY id LIMIT 1 OFFSET :since", since=since).fetchone()):
            return None
        condition = (
            f"AND source = :source AND time_us < :under AND +id >= :first AND {_STANDS} ORDER BY time_us LIMIT 1"
        )
        found = [r for s in sources for r in self._records(condition, source=s, under=under_us, first=first[0])]
        return min(found, key=lambda record: record.measurement.time_us or 0, default=None)

    def latest(self, fingerprint: str) -> Record | None:
        return next(self._records("AND fingerprint = :code ORDER BY id DESC LIMIT 1", code=fingerprint), None)

    def last_error(self, source: str) -> str | None:
        condition = "AND source = :source AND time_us IS NULL ORDER BY id DESC LIMIT 1"
        return next((record.measurement.error for record in self._records(condition, source=source)), None)

    def versions(self) -> Mapping[str, str]:
        return next((r.versions for r in self._records("AND +time_us IS NOT NULL ORDER BY id DESC LIMIT 1")), {})
