"""A store that lasts as long as the process, for when the real one cannot be read."""

from __future__ import annotations

from torch_autosched.search.store.interface import Store
from torch_autosched.search.store.records import Record, Winner
from torch_autosched.search.task import Task


class MemoryDatabase(Store):
    def __init__(self) -> None:
        self._records: dict[tuple[str, str], list[Record]] = {}
        self._winners: dict[tuple[str, str], Winner] = {}

    def add(self, task: Task, record: Record) -> None:
        self.records(task).append(record)

    def records(self, task: Task) -> list[Record]:
        return self._records.setdefault(task.identity, [])

    def set_winner(self, task: Task, winner: Winner) -> None:
        self._winners[task.identity] = winner

    def winner(self, task: Task) -> Winner | None:
        return self._winners.get(task.identity)
