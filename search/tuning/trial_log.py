"""One task's trials during a search. Each is stored as it comes, and kept in memory in case the database is lost."""

from __future__ import annotations

import json
from dataclasses import replace

from torch_autosched.lowering.versions import versions_for
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.store.interface import Store
from torch_autosched.search.store.memory import MemoryDatabase
from torch_autosched.search.store.records import Record, Winner, failure_versions
from torch_autosched.search.store.trials import TrialsInMemory
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult, choose_despite_loss, history_of, stored_winner


class TrialLog:
    def __init__(self, task: Task, database: Store) -> None:
        self._task, self._database = task, database
        self.history = TrialsInMemory(database.records(task))
        self.reused = len(self.history)
        self._winner = self.winner()

    def has_tried(self, source: str) -> bool:
        return bool(self.history.last_passed(source) or self.history.last_error(source))

    def knows(self, candidate: Candidate) -> bool:
        """Whether it has been timed, or has failed with today's compiler."""
        tried = self.history.latest(candidate.fingerprint)
        return bool(tried and (tried.measurement.time_us or self._still_fails(tried)))

    def failure_elsewhere(self, candidate: Candidate) -> Measurement | None:
        """Another process may have caught it out meanwhile, and a lucky pass here must not undo that."""
        tried = self._database.latest_by_any_process(self._task, candidate.fingerprint)
        return tried.measurement if tried and self._still_fails(tried) else None

    def _still_fails(self, record: Record) -> bool:
        return record.measurement.time_us is None and record.versions == self._versions(has_failed=True)

    def _versions(self, has_failed: bool) -> dict[str, str]:
        target = self._task.target
        return failure_versions(target) if has_failed else versions_for(target)

    def add(self, record: Record) -> None:
        record = replace(record, versions=self._versions(has_failed=record.measurement.time_us is None))
        self._database.add(self._task, record)
        self.history.add(replace(record, features=None))

    def winner(self) -> Winner | None:
        return stored_winner(self._task, self._database)

    def set_winner(self, winner: Winner) -> None:
        with self._database.history(self._task) as stored:  # other processes add theirs too
            count = len(stored)
        self._database.set_winner(self._task, replace(winner, records=count))
        self._winner = replace(winner, records=len(self.history))

    def note_use(self, with_library: bool, roofline_us: float | None = None) -> None:
        self._database.add_use(self._task, with_library, roofline_us)

    def result(self, library: bool) -> TuneResult:
        memory = MemoryDatabase()
        for record in self.history.records:
            memory.add(self._task, record)
        if self._winner:
            memory.set_winner(self._task, self._winner)
        result = choose_despite_loss(self._task, self._database, library, memory)
        return replace(result, reused=self.reused, history=history_of(self.history.records))


def record_of(source: str, candidate: Candidate, result: Measurement) -> Record:
    return Record(source, json.dumps(candidate.trace.as_json()), candidate.fingerprint, result)
