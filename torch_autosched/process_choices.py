"""What this whole process has chosen, for `tas.report` and `tas.export`, within a limit on memory."""

from __future__ import annotations

import threading
import warnings
import weakref
from typing import Any

from torch_autosched.choices import Choices, ConfigChoice
from torch_autosched.exports.file import Export

MOST_TASKS = 4096  # of models that are gone, and as many from `tune`
_FORGOTTEN = f"This process has met over {MOST_TASKS:,} tasks, so the earliest whose models are gone are left out"


class ProcessChoices:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._models: list[tuple[weakref.ref[Any], Choices]] = []  # oldest first, each with its session
        self._tuned = Choices()
        self._hand_written = Choices()  # their kernels keep as much for each key themselves
        self._has_forgotten = False

    def follow(self, session: object, choices: Choices) -> None:
        """A record that may grow for as long as its session lives."""
        with self._lock:
            kept, room = [(weakref.ref(session), choices)], MOST_TASKS
            for owner, record in reversed(self._models):
                is_alive = owner() is not None
                if not is_alive:
                    room -= max(1, len(record.tasks))
                if is_alive or room >= 0:
                    kept.append((owner, record))
            self._has_forgotten |= room < 0
            self._models = kept[::-1]

    def add_tuned(self, choices: Choices) -> None:
        with self._lock:
            tasks = self._tuned.tasks
            for identity, choice in choices.tasks.items():
                if not choice.miss:
                    tasks.pop(identity, None)  # so that it counts as the latest
                    tasks[identity] = choice
            while len(tasks) > MOST_TASKS:
                del tasks[next(iter(tasks))]
                self._has_forgotten = True

    def add_config(self, choice: ConfigChoice) -> None:
        with self._lock:
            self._hand_written.configs.append(choice)

    def of_models(self) -> Choices:
        with self._lock:
            total = Choices.merged(record for _, record in self._models)
            total.configs = list(self._hand_written.configs)
        if self._has_forgotten:
            total.note(_FORGOTTEN)
        return total

    def export(self) -> Export:
        """The best for each task. A tie goes to the latest."""
        best = Export()
        with self._lock:
            for record in reversed([self._hand_written, self._tuned, *(record for _, record in self._models)]):
                best.merge(record.export())
        if self._has_forgotten:
            warnings.warn(f"{_FORGOTTEN}; `torch-autosched export` reads them from the database", stacklevel=1)
        return best


PROCESS_CHOICES = ProcessChoices()
