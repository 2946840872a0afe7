"""The verdicts on a graph's layouts and partitions, and which of them hold."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from math import inf

from torch_autosched.lowering.errors import surviving
from torch_autosched.options import Options
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.kernels import Kernels

_SECONDS_FOR_EACH, _TRIALS_FOR_EACH = 4, 48  # of the budget, that allow for one more contest
_MOST_CONTESTS = 48


class Question(ABC):
    """Whether the `challengers` should do the work that the rules gave to the `holders`."""

    least_gain: float

    @property
    @abstractmethod
    def topic(self) -> str:
        """The start of its key, which is the same on any hardware."""

    @property
    @abstractmethod
    def holders(self) -> list[Task]: ...

    @property
    @abstractmethod
    def challengers(self) -> list[Task]: ...

    @cached_property
    def key(self) -> str:
        return f"{self.topic}-{digest([self.holders[0].target.key])}"


class Decisions:
    def __init__(self, options: Options, kernels: Kernels) -> None:
        self._options, self._kernels = options, kernels
        self._verdicts: dict[str, Verdict] = {}

    def store(self, verdicts: dict[str, Verdict]) -> None:
        self._verdicts |= verdicts
        with surviving("the decisions on the graph are not stored"):
            for key, verdict in verdicts.items():
                self._kernels.database.set_verdict(key, verdict)

    def known(self, prefix: str) -> dict[str, Verdict]:
        stored = self._kernels.server.export.verdicts if self._kernels.server else {}
        if not self._kernels.server and self._options.search_graph:
            with surviving("stored decisions on the graph are not used"):
                stored = self._kernels.database.verdicts()
        return {key: verdict for key, verdict in (stored | self._verdicts).items() if key.startswith(prefix)}

    def verdict_on(self, question: Question, verdicts: dict[str, Verdict]) -> Verdict | None:
        """A served file may be from other hardware."""
        others = (verdict for key, verdict in verdicts.items() if key.startswith(question.topic))
        return verdicts.get(question.key) or (next(others, None) if self._kernels.server else None)

    def favours_change(self, question: Question, verdict: Verdict | None) -> bool:
        is_faster = verdict is not None and verdict.tuned_us * question.least_gain < verdict.original_us
        if (server := self._kernels.server) and not all(map(server.has, question.holders)):
            is_faster = True  # the file may have only the other way's kernels, from other hardware or an older rule
        if not is_faster or not (tasks := question.challengers):
            return False
        known = (self._kernels.results.get(task.identity) for task in tasks)
        return not any(result.error for result in known if result) and (not server or all(map(server.has, tasks)))


def most_contests(allowance: Budget) -> int:
    limits = ((allowance.seconds, _SECONDS_FOR_EACH), (allowance.trials, _TRIALS_FOR_EACH))
    return max(0, int(min(_MOST_CONTESTS, *(inf if limit is None else limit / each for limit, each in limits))))


def digest(texts: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:24]
