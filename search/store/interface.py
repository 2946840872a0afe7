"""What a user's database must do, and all that the search asks of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Protocol

from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.store.records import Record, Winner
from torch_autosched.search.store.trials import Trials, TrialsInMemory
from torch_autosched.search.task import Task

Sample = tuple[str, list[float], float | None]  # a task's key, a trial's features, and its time


class Database(Protocol):
    def add(self, task: Task, record: Record) -> None: ...

    def records(self, task: Task) -> list[Record]:
        """All trials of the task on its target, oldest first."""

    def set_winner(self, task: Task, winner: Winner) -> None: ...

    def winner(self, task: Task) -> Winner | None: ...


class Store(ABC):
    """The whole protocol. With only the four methods of a `Database`, nothing carries over from one task to another."""

    keeps_samples: ClassVar[bool] = False  # otherwise the cost model replays a task's earlier trials to learn from them

    @abstractmethod
    def add(self, task: Task, record: Record) -> None: ...

    @abstractmethod
    def records(self, task: Task) -> list[Record]: ...

    @abstractmethod
    def set_winner(self, task: Task, winner: Winner) -> None: ...

    @abstractmethod
    def winner(self, task: Task) -> Winner | None: ...

    def history(self, task: Task) -> AbstractContextManager[Trials]:
        """Hold it briefly, as no other process may be able to write meanwhile."""
        return nullcontext(TrialsInMemory(self.records(task)))

    def latest_by_any_process(self, task: Task, fingerprint: str) -> Record | None:
        """The latest trial of that kernel, if other processes can have added to this store."""
        return None

    def winners_elsewhere(self, task: Task) -> list[tuple[str, Winner]]:
        """The task's winners on the other targets of its kind, each with that target's key, the most alike first."""
        return []

    def similar(self, task: Task, count: int) -> list[Trace]:
        """The fastest searched trace of each of the tasks that are nearest to this one, on its target."""
        return []

    def samples(self, target: str, tasks: Sequence[str], count: int) -> list[Sample]:
        """Of the latest `count` trials on the target, and of as many on these tasks."""
        return []

    def add_use(self, task: Task, library: bool, least_us: float | None = None) -> None:
        """Note that a search met the task, and whether the library competed, so that its choice can be exported."""
        return

    def least_us(self, task: Task) -> float | None:
        """The latest roofline that `add_use` was given."""
        return None


class _UsersDatabase(Store):
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, task: Task, record: Record) -> None:
        self._database.add(task, record)

    def records(self, task: Task) -> list[Record]:
        return self._database.records(task)

    def set_winner(self, task: Task, winner: Winner) -> None:
        self._database.set_winner(task, winner)

    def winner(self, task: Task) -> Winner | None:
        return self._database.winner(task)


def as_store(database: Database) -> Store:
    return database if isinstance(database, Store) else _UsersDatabase(database)
