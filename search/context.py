"""The parts that tune one task, each replaceable by any object with the same methods."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.errors import AutoschedError, ScheduleError
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Builder, Measurement, Runner
from torch_autosched.search.model.cost_model import CostModel
from torch_autosched.search.optional import Completed
from torch_autosched.search.rules.protocols import Postproc
from torch_autosched.search.space.generator import RuleSpace, ScheduleFn, SpaceGenerator
from torch_autosched.search.space.mutators import Mutator, default_mutators
from torch_autosched.search.space.postprocs import default_postprocs
from torch_autosched.search.store.interface import Database
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task

Callback = Callable[[Task, Sequence[Candidate], Sequence[Measurement]], None]


_METHODS = {
    "space_generator": "generate",
    "search_strategy": "generate_measure_candidates",
    "mutators": "mutate",
    "postprocs": "apply",
    "cost_model": "predict",
    "database": "records",
    "builder": "build",
    "runner": "run",
    "callbacks": "__call__",
    "seed_traces": "with_decisions",
}
_HOPELESS = 3  # times the analytic estimate of the best first guess


class SearchStrategy(Protocol):
    def initialize(self, context: TuneContext) -> None:
        """Attach the strategy to one task's context."""

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: Sequence[Schedule],
        database: Database | None = None,
        cost_model: CostModel | None = None,
    ) -> None:
        """Begin a search, forgetting any earlier one."""

    def generate_measure_candidates(self) -> list[Candidate] | None:
        """At most `num_trials_per_iter` candidates, or None once the search is over."""

    def notify_runner_results(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        """The outcome of those candidates that were measured."""

    def post_tuning(self) -> None:
        """End the search."""

    def clone(self) -> SearchStrategy:
        """A strategy with the same settings, which shares no state with this one."""


class StrategyTraits(Completed[SearchStrategy]):
    proposes_ahead = False  # whether it may be asked for a round before it has heard of the last


@dataclass
class TuneContext:
    """A part left as None is the default one when the context is tuned."""

    task: Task
    space_generator: SpaceGenerator = field(default_factory=RuleSpace)
    search_strategy: SearchStrategy | None = None
    mutators: Sequence[Mutator] = field(default_factory=default_mutators)
    postprocs: Sequence[Postproc] = field(default_factory=default_postprocs)
    cost_model: CostModel | None = None
    database: Database | None = None
    builder: Builder | None = None
    runner: Runner | None = None
    callbacks: Sequence[Callback] = ()
    seed: int = 0
    seed_traces: Sequence[Trace] = ()

    def __post_init__(self) -> None:
        if inspect.isfunction(self.space_generator):
            self.space_generator = ScheduleFn(self.space_generator)
        for name, method in _METHODS.items():
            given = getattr(self, name)
            if name.endswith("s") and not isinstance(given, (list, tuple)):
                raise AutoschedError(f"{name} must be a list, not {given!r}")
            if given is None:
                continue
            for part in given if name.endswith("s") else [given]:
                if isinstance(part, type) or not hasattr(part, method):
                    raise AutoschedError(f"{name} needs an instance with the method {method}, not {part!r}")
        self.rng = random.Random(self.seed)
        self._hopeless_us = inf

    def generate_design_spaces(self) -> list[Schedule]:
        spaces = self.space_generator.generate(self.task, self.rng.getrandbits(31))
        estimates = filter(None, map(self._estimate_us, spaces))
        self._hopeless_us = min([self._hopeless_us, *(_HOPELESS * estimate for estimate in estimates)])
        return spaces

    def is_worth_measuring(self, candidate: Candidate) -> bool:
        """Whether the target can run it, and as far as an estimate can tell, whether it is not hopeless."""
        is_hopeless = self._hopeless_us < (self._estimate_us(candidate.schedule) or 0)
        return not is_hopeless and isinstance(candidate.lowering, Lowered)

    def _estimate_us(self, schedule: Schedule) -> float | None:
        return tuner_for(self.task.target).estimate_us(schedule.mod)

    def replay(self, trace: Trace, resample: bool = False) -> Candidate | None:
        """The candidate that a trace gives, with its decisions or with new ones; None if it is rejected."""
        trace = trace.without_postproc()
        if resample:
            trace = trace.with_decisions(dict.fromkeys(trace.decisions))
        try:
            sch = trace.apply(Schedule(self.task, self.rng.getrandbits(31), error_render_level="none"))
            sch.enter_postproc()
            return Candidate(sch) if all(postproc.apply(sch) for postproc in self.postprocs) else None
        except ScheduleError:
            return None
