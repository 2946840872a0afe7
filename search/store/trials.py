"""One task's trials on one target, and the questions that are asked of them. None looks at every trial."""

from __future__ import annotations

import heapq
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import inf
from typing import Protocol

from torch_autosched.search.store.records import Record

GENERATED = ("default", "search")


class Trials(Protocol):
    """A kernel whose latest trial failed counts as failed, whatever times it had before."""

    def __len__(self) -> int: ...

    def fastest(self, *sources: str, since: int = 0, under_us: float = inf) -> Record | None:
        """Leaving out the first `since` trials."""

    def latest(self, fingerprint: str) -> Record | None: ...

    def last_error(self, source: str) -> str | None: ...

    def versions(self) -> Mapping[str, str]:
        """Of the latest trial that passed."""


def fastest_us(trials: Trials, *sources: str) -> float | None:
    record = trials.fastest(*sources)
    return record.measurement.time_us if record else None


class TrialsInMemory:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.records: list[Record] = []
        self._by_time: dict[str, list[tuple[float, int]]] = defaultdict(list)  # by source
        self._latest: dict[str, Record] = {}
        self._last_error: dict[str, str | None] = {}
        self._last_passed: dict[str | None, Record] = {}  # by source, and under None of any
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if (time_us := record.measurement.time_us) is None:
            self._last_error[record.source] = record.measurement.error
        else:
            insort(self._by_time[record.source], (time_us, len(self.records)))
            self._last_passed[None] = self._last_passed[record.source] = record
        if record.fingerprint:
            self._latest[record.fingerprint] = record
        self.records.append(record)

    def __len__(self) -> int:
        return len(self.records)

    def fastest_first(self, *sources: str, since: int = 0) -> Iterator[Record]:
        merged = heapq.merge(*(self._by_time[source] for source in sources))
        return filter(self._stands, (self.records[position] for _, position in merged if position >= since))

    def fastest(self, *sources: str, since: int = 0, under_us: float = inf) -> Record | None:
        record = next(self.fastest_first(*sources, since=since), None)
        return record if record and (record.measurement.time_us or 0) < under_us else None

    def latest(self, fingerprint: str) -> Record | None:
        return self._latest.get(fingerprint)

    def last_error(self, source: str) -> str | None:
        return self._last_error.get(source)

    def last_passed(self, source: str) -> Record | None:
        record = self._last_passed.get(source)
        return record if record and self._stands(record) else None

    def versions(self) -> Mapping[str, str]:
        return self._last_passed[None].versions if self._last_passed else {}

    def _stands(self, record: Record) -> bool:
        return self._latest.get(record.fingerprint or "", record).measurement.time_us is not None
