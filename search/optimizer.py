"""Tunes one task, a round at a time."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from math import inf

from torch_autosched.lowering.errors import LoweringError, MachineError, ScheduleError
from torch_autosched.lowering.lowered import Lowered
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.candidate import Candidate, trace_of
from torch_autosched.search.choice import TuneResult, library_competes, replay
from torch_autosched.search.context import TuneContext
from torch_autosched.search.database import SqliteDatabase
from torch_autosched.search.finals import comparing_seconds, finalists, winner_among
from torch_autosched.search.history import GENERATED, fastest_us
from torch_autosched.search.ledger import Ledger, record_of
from torch_autosched.search.measure.results import UNCHECKABLE, Builder, BuildResult, Measurement
from torch_autosched.search.measure.screening import flaw
from torch_autosched.search.measure.waiting import OutOfTime, concurrently
from torch_autosched.search.model.cost_model import learnt_row
from torch_autosched.search.records import Record
from torch_autosched.search.similarity import adapted
from torch_autosched.search.space.default import default_schedule

_ROUND_SIZES = {"cpu": 4, "interpreter": 4, "cuda": 8}  # a GPU's kernels are slow to compile, and its host has cores
_LARGEST_ROUND = 64
_EMPTY_ROUNDS = 3
_RELEARNED = 128
_DONORS = 2
_FEWEST_ROUNDS, _NEAR_ROOFLINE = 2, 0.93
_PATIENCE, _GAIN = 48, 1.01  # trials without so much gain

Builds = Mapping[Candidate, BuildResult]


def build_all(builder: Builder, candidates: Iterable[Candidate]) -> Builds:
    kernels = {c: c.lowering for c in candidates if isinstance(c.lowering, Lowered)}
    return dict(zip(kernels, builder.build(list(kernels.values()))))


class TaskOptimizer:
    """`context` has every part filled in. Unless its model `remembers` the task's earlier trials, it is taught them."""

    def __init__(self, context: TuneContext, library: bool, remembers: bool) -> None:
        assert context.search_strategy and context.cost_model and context.database
        assert context.builder and context.runner
        self.task = context.task
        self._context = context
        self._strategy, self._model, self._database = context.search_strategy, context.cost_model, context.database
        self._builder, self._runner = context.builder, context.runner
        self._library, self._with_library = library, library_competes(self.task, library)
        self._remembers = remembers
        self._ledger = Ledger(self.task, self._database)
        self._history = self._ledger.history
        self._is_searching = False
        self._needs_finals = self._with_library and not self._ledger.has_tried("library")
        self._is_default_suspect = False
        self._empty_rounds = 0
        self._flaw: LoweringError | None = None  # of the first design space, as it was generated
        self._last_gain = 0, inf  # the trial, and the time that it reached
        self._elsewhere = (
            self._database.winners_elsewhere(self.task) if isinstance(self._database, SqliteDatabase) else []
        )
        self.is_done = False
        self.trials = 0
        self.best_by_round: list[float] = []
        self._ledger.note_use(self._with_library)

    @property
    def best_us(self) -> float | None:
        return fastest_us(self._history, *GENERATED)

    @property
    def library_us(self) -> float | None:
        return fastest_us(self._history, "library") if self._with_library else None

    @cached_property
    def least_us(self) -> float:
        """The task's roofline, or 0 if the runner knows none."""
        return getattr(self._runner, "least_us", lambda task: 0.0)(self.task)

    @property
    def has_converged(self) -> bool:
        if (best_us := self.best_us) is None or len(self.best_by_round) < _FEWEST_ROUNDS:
            return False
        return self.trials - self._last_gain[0] >= _PATIENCE or self.least_us >= _NEAR_ROOFLINE * best_us

    @property
    def finals_seconds(self) -> float:
        return comparing_seconds(self._history, self._with_library) if self._needs_finals else 0.0

    def missing_default(self) -> Candidate | None:
        try:
            candidate = Candidate(default_schedule(self.task))
        except LoweringError:
            return None
        return None if self._ledger.knows(candidate) else candidate

    def measure_default(self, candidate: Candidate, builds: Builds) -> None:
        """It meets the library at once, which settles a task that is never searched."""
        is_first = self.best_us is None
        try:
            self._measure([candidate], "default", inf, builds)
        except OutOfTime as interruption:
            self._is_default_suspect = interruption.was_running  # it may hang
            raise
        if is_first and self.best_us:
            self._hold_finals({candidate: "default"})
            _ = self.least_us  # while the runner has the task's inputs at hand

    def search_round(self, trials_left: int, deadline: float) -> None:
        if not self._is_searching and (carried := self._carried_over()[:trials_left]):
            self._measure(carried, "search", deadline)
            return
        if not self._is_searching:
            self._begin_search(trials_left)
        proposed = self._strategy.generate_measure_candidates()
        wrapped = [Candidate(item) if isinstance(item, Schedule) else item for item in proposed or ()]
        untried = {c.fingerprint: c for c in wrapped if not self._history.latest(c.fingerprint)}
        if new := list(untried.values())[:trials_left]:
            self._strategy.notify_runner_results(*self._measure(new, "search", deadline))
        self._empty_rounds = 0 if new else self._empty_rounds + 1
        self.is_done |= proposed is None or self._empty_rounds >= _EMPTY_ROUNDS
        if self._empty_rounds >= _EMPTY_ROUNDS and self._flaw and not self._ledger.has_tried("search"):
            warnings.warn(f"no candidate for {self.task.name} could be built: {self._flaw}", stacklevel=1)
        self.best_by_round.append(self.best_us or inf)

    def _carried_over(self) -> list[Candidate]:
        """The task's winners on other hardware or another Triton, until they have been tried here."""
        found = {}
        for _, winner in self._elsewhere[:_DONORS]:
            with suppress(ScheduleError, LoweringError):
                candidate = Candidate(replay(self.task, winner.trace))
                found[candidate.fingerprint] = candidate
        return [candidate for fingerprint, candidate in found.items() if not self._history.latest(fingerprint)]

    def _begin_search(self, max_trials: int) -> None:
        earlier = [record for record in self._history.records[: self._ledger.reused] if record.trace_json][-_RELEARNED:]
        for record in () if self._remembers else earlier:
            with suppress(ScheduleError):
                assert record.trace is not None
                self._model.update(
                    self.task, [Candidate(record.trace.apply(Schedule(self.task)))], [record.measurement]
                )
        spaces = self._context.generate_design_spaces()
        self._context.seed_traces = [*self._context.seed_traces, *self._borrowed(spaces)]
        self._strategy.initialize(self._context)
        round_size = min(max(_ROUND_SIZES[self.task.target.kind], 2 * self._width), _LARGEST_ROUND, max_trials)
        self._strategy.pre_tuning(max_trials, round_size, spaces, self._database, self._model)
        if isinstance(first := Candidate(spaces[0]).lowering, LoweringError):
            self._flaw = first
        self._is_searching = True

    def _borrowed(self, spaces: Sequence[Schedule]) -> list[Trace]:
        """The best traces of the most similar tasks, adapted to this one."""
        donors = self._database.similar(self.task, _DONORS) if isinstance(self._database, SqliteDatabase) else []
        donors = [winner.trace for _, winner in self._elsewhere[:1]] + donors
        traces = [trace_of(space).simplified(remove_postproc=True) for space in spaces]
        return [trace for donor in donors if (trace := adapted(donor, traces))]

    def _measure(
        self, candidates: Sequence[Candidate], source: str, deadline: float, builds: Builds | None = None
    ) -> tuple[Sequence[Candidate], list[Measurement]]:
        """Build all, and only then time them: a compiler at work would spoil the timings."""
        builds = builds or build_all(self._builder, candidates)
        for candidate, built in builds.items():
            candidate.resources = built.resources
        if any(built.resources for built in builds.values()):  # the model knows more now, and time may run out
            scores = dict(zip(candidates, self._model.predict(self.task, candidates)))
            candidates = sorted(candidates, key=lambda candidate: -scores[candidate])
        expected_us = getattr(self._model, "expected_us", None) if source == "search" else None
        predicted = dict(zip(candidates, expected_us(self.task, candidates) if expected_us else ()))
        results: dict[Candidate, Measurement] = {}

        def trial(candidate: Candidate) -> Measurement:
            if not isinstance(candidate.lowering, Lowered):
                return Measurement(None, 0.0, f"cannot be lowered: {candidate.lowering}")
            if error := (built := builds[candidate]).error or (source == "search" and flaw(candidate)):
                return Measurement(None, built.elapsed_s, error)
            (result,) = self._runner.run(self.task, [candidate.lowering])
            return replace(result, elapsed_s=result.elapsed_s + built.elapsed_s)

        def keep(candidate: Candidate, result: Measurement) -> None:
            if not _is_uncheckable(result):
                result = (self._ledger.failure_elsewhere(candidate) if result.time_us else None) or result
                self._add_trial(source, candidate, result, predicted.get(candidate))
                results[candidate] = result
            elif not self.is_done:
                warnings.warn(f"{self.task.name} is not searched, as {result.error}", stacklevel=1)
                self.is_done = True

        in_time = takewhile(lambda _: not self.is_done and not (results and time.monotonic() > deadline), candidates)
        concurrently(trial, in_time, self._width, keep)
        measured = list(results), list(results.values())
        self._model.update(self.task, *measured)
        for callback in self._context.callbacks:
            callback(self.task, *measured)
        return measured

    @property
    def _width(self) -> int:
        return getattr(self._runner, "width", lambda task: 1)(self.task)

    def _add_trial(self, source: str, candidate: Candidate, result: Measurement, predicted_us: float | None) -> None:
        record = record_of(source, candidate, result)
        self._ledger.add(replace(record, features=learnt_row(candidate), predicted_us=predicted_us))
        self.trials, self._needs_finals = self.trials + 1, True
        if result.time_us and result.time_us * _GAIN < self._last_gain[1]:
            self._last_gain = self.trials, result.time_us

    def compare_finalists(self) -> None:
        """Times taken minutes apart are not comparable, so the best few meet their rivals in one run."""
        if self._needs_finals and self.best_us:
            self._hold_finals(finalists(self.task, self._history, self._ledger.winner()))

    def _hold_finals(self, sources: dict[Candidate, str]) -> None:
        kernels = [candidate.lowering for candidate in sources if isinstance(candidate.lowering, Lowered)]
        if len(kernels) + self._with_library > 1:
            self._builder.build(kernels)
            results = self._runner.run(self.task, [*kernels, *[None] * self._with_library])
            library = results[-1] if self._with_library else None
            if library:
                self._ledger.add(Record("library", None, None, library))
            for (candidate, source), result in zip(sources.items(), results):
                if result.time_us is None and not _is_uncheckable(result):  # it passed once, by luck
                    self._ledger.add(record_of(source, candidate, result))
            if winner := winner_among(sources, results, library):
                self._ledger.set_winner(winner)
        self._needs_finals = False

    def finish(self) -> TuneResult:
        if self._is_searching:
            self._strategy.post_tuning()
        roofline_us = vars(self).get("least_us") or None
        with suppress(MachineError):  # the search has said so
            self._ledger.note_use(self._with_library, roofline_us)
        result = self._ledger.result(self._library)
        result = replace(result, trials=self.trials, roofline_us=roofline_us or result.roofline_us)
        if self._is_default_suspect and result.source == "default" and result.generated_us is None:
            return replace(result, source="library", error="the budget ran out during the default schedule's trial")
        return result


def _is_uncheckable(result: Measurement) -> bool:
    return (result.error or "").startswith(UNCHECKABLE)
