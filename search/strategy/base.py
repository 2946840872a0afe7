"""The life cycle that the shipped strategies share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.candidate import Candidate, trace_of
from torch_autosched.search.context import TuneContext
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.cost_model import CostModel
from torch_autosched.search.store.interface import Database
from torch_autosched.search.store.records import settled_fingerprints


@dataclass(eq=False)
class Strategy(ABC):
    """A subclass's fields are its settings. It implements `propose`, and may extend the other steps."""

    proposes_ahead: ClassVar[bool] = False  # whether it may be asked for a round before it has heard of the last

    def __init_subclass__(cls) -> None:
        """Each class says so for itself, since a subclass's own steps may count on taking turns."""
        cls.proposes_ahead = vars(cls).get("proposes_ahead", False)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            most = setting.metadata.get("max", 1)
            if setting.type == "float" and not (isinstance(value, (int, float)) and 0 <= value <= most):
                raise AutoschedError(f"{setting.name} must be between 0 and {most}, not {value!r}")
            if setting.type == "int" and not (isinstance(value, int) and value >= setting.metadata.get("min", 1)):
                raise AutoschedError(f"{setting.name} must be an integer of at least {setting.metadata.get('min', 1)}")
        self._context: TuneContext | None = None
        self._is_searching = False

    @property
    def context(self) -> TuneContext:
        if self._context is None:
            raise AutoschedError("call initialize(context) on the strategy first")
        return self._context

    def initialize(self, context: TuneContext) -> None:
        self._context = context

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: Sequence[Schedule],
        database: Database | None = None,
        cost_model: CostModel | None = None,
    ) -> None:
        if not design_spaces or num_trials_per_iter < 1:
            raise AutoschedError("a search needs at least one design space, and at least one trial a round")
        task = self.context.task
        self.spaces = [trace_of(space).simplified(remove_postproc=True) for space in design_spaces]
        self.database, self.cost_model = database, cost_model
        self._seen = set(settled_fingerprints(database.records(task), task.target)) if database else set()
        self._trials_left, self._round_size = max_trials, num_trials_per_iter
        self._is_searching = True

    def generate_measure_candidates(self) -> list[Candidate] | None:
        if not self._is_searching:
            raise AutoschedError("call pre_tuning on the strategy first")
        if self._trials_left <= 0:
            return None
        with collector_paused():
            candidates = self.propose(min(self._round_size, self._trials_left))
        self._trials_left -= len(candidates)
        return candidates

    @abstractmethod
    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` candidates, passed through `take_new`."""

    def take_new(self, candidates: Iterable[Candidate | None], count: int) -> list[Candidate]:
        """The first `count` that are worth measuring, and whose code is new."""
        taken: list[Candidate] = []
        if count <= 0:
            return taken
        for candidate in candidates:
            if candidate and self.context.is_worth_measuring(candidate) and candidate.fingerprint not in self._seen:
                self._seen.add(candidate.fingerprint)
                taken.append(candidate)
                if len(taken) == count:
                    break
        return taken

    def notify_runner_results(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        if not self._is_searching:
            raise AutoschedError("call pre_tuning on the strategy first")

    def post_tuning(self) -> None:
        self._is_searching = False

    def clone(self) -> Self:
        """The clone has the same context, until it is initialised with another, and no search under way."""
        twin = replace(self)
        twin._context = self._context
        return twin
