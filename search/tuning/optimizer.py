"""Tunes one task. It says what to build and measure next, as jobs, and learns from what they give."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.errors import LoweringError, MachineError, ScheduleError
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.candidate import Candidate, trace_of
from torch_autosched.search.context import StrategyTraits, TuneContext
from torch_autosched.search.measure.results import (
    NO_ROOM,
    UNCHECKABLE,
    BuildResult,
    Measurement,
    WholeBuilder,
    WholeRunner,
)
from torch_autosched.search.measure.workers.waiting import OutOfTime
from torch_autosched.search.model.cost_model import WholeCostModel, learnt_row
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.space.transfer import adapted
from torch_autosched.search.store.interface import as_store
from torch_autosched.search.store.records import Record
from torch_autosched.search.store.trials import GENERATED, fastest_us
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.tuning.choice import TuneResult, library_competes, replay
from torch_autosched.search.tuning.finals import comparing_seconds, finalists, finalists_seconds, winner_among
from torch_autosched.search.tuning.jobs import Job
from torch_autosched.search.tuning.trial_log import TrialLog, record_of

_LARGEST_ROUND = 64
_EMPTY_ROUNDS = 3
_RELEARNED = 128
_RECENT_TRIALS = 32
_DONORS = 2
_FEWEST_ROUNDS, _NEAR_ROOFLINE = 2, 0.93
_PATIENCE, _GAIN = 48, 1.01  # trials without so much gain
_TRIALS_WITHOUT_ROOM = 8  # in a row, after which the GPU is taken to stay full


@dataclass
class _Round:
    """Candidates that are tried together. The cost model and the others hear of them once all are accounted for."""

    source: str
    waiting: int
    is_proposed: bool  # by the strategy
    results: dict[Candidate, Measurement] = field(default_factory=dict)


class TaskOptimizer:
    """`context` has every part filled in. Unless its model `remembers` the task's earlier trials, it is taught them."""

    def __init__(self, context: TuneContext, library: bool, remembers: bool) -> None:
        assert context.search_strategy and context.cost_model and context.database
        assert context.builder and context.runner
        self.task = context.task
        self._context = context
        self._strategy, self._model = context.search_strategy, context.cost_model
        self._database = as_store(context.database)
        self._builder, self._runner = WholeBuilder(context.builder), WholeRunner(context.runner)
        self._proposes_ahead = StrategyTraits(self._strategy).proposes_ahead
        self._library, self._with_library = library, library_competes(self.task, library)
        self._remembers = remembers
        self._log = TrialLog(self.task, self._database)
        self._history = self._log.history
        self._is_searching = False
        self._needs_finals = self._with_library and not self._log.has_tried("library")
        self._is_default_suspect = False
        self._empty_rounds = 0
        self._flaw: LoweringError | None = None  # of the first design space, as it was generated
        self._last_gain = 0, inf  # the trial, and the time that it reached
        self._elsewhere = self._database.winners_elsewhere(self.task)
        self._under_way: set[str] = set()  # the fingerprints of candidates
        self._built: set[str] = set()
        self._trial_seconds = deque[float](maxlen=_RECENT_TRIALS)  # that the runner took for each that passed
        self._trials_without_room = 0
        self._can_be_checked = True
        self.chance_of_use: Callable[[], float] = lambda: 1.0  # less for one that only a contest can bring in
        self.is_done = False
        self.is_judged = False  # its finals have begun
        self.rounds_begun = 0
        self.trials = 0
        self.best_by_round: list[float] = []
        self._log.note_use(self._with_library)

    @property
    def best_us(self) -> float | None:
        return fastest_us(self._history, *GENERATED)

    @property
    def library_us(self) -> float | None:
        return fastest_us(self._history, "library") if self._with_library else None

    @cached_property
    def least_us(self) -> float:
        """The task's roofline, or 0 if the runner knows none."""
        return self._runner.least_us(self.task)

    @property
    def has_converged(self) -> bool:
        if (best_us := self.best_us) is None or len(self.best_by_round) < _FEWEST_ROUNDS:
            return False
        return self.trials - self._last_gain[0] >= _PATIENCE or self.least_us >= _NEAR_ROOFLINE * best_us

    @property
    def trials_under_way(self) -> int:
        return len(self._under_way)

    @property
    def can_propose(self) -> bool:
        return not self._under_way or self._proposes_ahead

    @property
    def finals_seconds(self) -> float:
        if not self._needs_finals:
            return 0.0
        each_s = finalists_seconds(self._trial_seconds, self.task.target.is_on_host)
        return comparing_seconds(self._history, self._with_library, each_s)

    def default_trial(self) -> list[Job]:
        """Nothing, if it is known."""
        try:
            candidate = Candidate(default_schedule(self.task))
        except LoweringError:
            return []
        return [] if self._log.knows(candidate) else self._trials([candidate], "default")

    def next_round(self, trials_left: int) -> list[Job]:
        if not self._is_searching and (carried := self._carried_over()[:trials_left]):
            return self._trials(carried, "search")
        if not self._is_searching:
            self._begin_search(trials_left + len(self._under_way))  # it may propose those again, which then go unused
        proposed = self._strategy.generate_measure_candidates()
        wrapped = [Candidate(item) if isinstance(item, Schedule) else item for item in proposed or ()]
        new = list({c.fingerprint: c for c in wrapped if self._is_untried(c)}.values())[:trials_left]
        self.rounds_begun += 1
        self._empty_rounds = 0 if new else self._empty_rounds + 1
        self.is_done |= proposed is None or self._empty_rounds >= _EMPTY_ROUNDS
        has_none = not self._log.has_tried("search") and self.rounds_begun == self._empty_rounds
        if self._empty_rounds >= _EMPTY_ROUNDS and self._flaw and has_none:
            warnings.warn(f"no candidate for {self.task.name} could be built: {self._flaw}", stacklevel=1)
        if not new:
            self.best_by_round.append(self.best_us or inf)
        return self._trials(new, "search", is_proposed=True)

    def _is_untried(self, candidate: Candidate) -> bool:
        return candidate.fingerprint not in self._under_way and not self._log.knows(candidate)

    def _carried_over(self) -> list[Candidate]:
        """The task's winners on other hardware or another Triton, until they have been tried here."""
        found = {}
        for _, winner in self._elsewhere[:_DONORS]:
            with suppress(ScheduleError, LoweringError):
                candidate = Candidate(replay(self.task, winner.trace))
                found[candidate.fingerprint] = candidate
        return list(filter(self._is_untried, found.values()))

    def _begin_search(self, max_trials: int) -> None:
        if not self._remembers:
            self._teach_earlier_trials()
        spaces = self._context.generate_design_spaces()
        self._context.seed_traces = [*self._context.seed_traces, *self._borrowed(spaces)]
        self._strategy.initialize(self._context)
        width = self._runner.width(self.task)
        round_size = min(max(tuner_for(self.task.target).round_size, 2 * width), _LARGEST_ROUND, max_trials)
        self._strategy.pre_tuning(max_trials, round_size, spaces, self._context.database, self._model)
        if isinstance(first := Candidate(spaces[0]).lowering, LoweringError):
            self._flaw = first
        self._is_searching = True

    def _teach_earlier_trials(self) -> None:
        earlier = [record for record in self._history.records[: self._log.reused] if record.trace_json]
        for record in earlier[-_RELEARNED:]:
            with suppress(ScheduleError):
                assert record.trace is not None
                candidate = Candidate(record.trace.apply(Schedule(self.task)))
                self._model.update(self.task, [candidate], [record.measurement])

    def _borrowed(self, spaces: Sequence[Schedule]) -> list[Trace]:
        """The best traces of the most similar tasks, adapted to this one."""
        donors = [winner.trace for _, winner in self._elsewhere[:1]] + self._database.similar(self.task, _DONORS)
        traces = [trace_of(space).simplified(remove_postproc=True) for space in spaces]
        return [trace for donor in donors if (trace := adapted(donor, traces))]

    def _trials(self, candidates: Sequence[Candidate], source: str, is_proposed: bool = False) -> list[Job]:
        round_, jobs = _Round(source, len(candidates), is_proposed), []
        for candidate in candidates:
            self._under_way.add(candidate.fingerprint)
            measure, take = partial(self._try, candidate, source), partial(self._take_trial, candidate, round_)
            jobs.append(
                Job(
                    self.task,
                    self._builder,
                    self._runner,
                    _kernels([candidate]),
                    measure,
                    take,
                    self._takes_trials,
                    is_trial=True,
                )
            )
        return jobs

    def _takes_trials(self) -> bool:
        return self._can_be_checked and not self.is_judged

    def _try(self, candidate: Candidate, source: str, builds: Sequence[BuildResult]) -> list[Measurement]:
        """It may run in another thread, beside the search's."""
        if not isinstance(candidate.lowering, Lowered):
            return [Measurement(None, 0.0, f"cannot be lowered: {candidate.lowering}")]
        (built,), start = builds, time.perf_counter()
        candidate.resources = built.resources
        if error := built.error or (source == "search" and candidate.flaw):
            return [Measurement(None, built.elapsed_s, error)]
        try:
            (result,) = self._runner.run(self.task, [candidate.lowering])
        except OutOfTime as interruption:
            self._is_default_suspect |= source == "default" and interruption.was_running  # it may hang
            raise
        if result.time_us:
            self._built.add(candidate.fingerprint)
            self._trial_seconds.append(time.perf_counter() - start)
        return [replace(result, elapsed_s=result.elapsed_s + built.elapsed_s)]

    def _take_trial(self, candidate: Candidate, round_: _Round, results: Sequence[Measurement] | None) -> list[Job]:
        self._under_way.remove(candidate.fingerprint)
        had_none = self.best_us is None
        for result in results or ():
            if _is_uncheckable(result):
                self._note_uncheckable(result)
            else:
                result = (self._log.failure_elsewhere(candidate) if result.time_us else None) or result
                self._add_trial(round_.source, candidate, result)
                round_.results[candidate] = result
        round_.waiting -= 1
        if not round_.waiting:
            self._conclude(round_)
        if not (had_none and self.best_us):
            return []
        # The first kernel that works is compared with the library's now, in case the budget leaves no time for finals.
        _ = self.least_us  # while the runner has the task's inputs at hand
        return self._comparison({candidate: round_.source}, is_final=self.trials == 1 and not self._under_way)

    def _conclude(self, round_: _Round) -> None:
        measured = list(round_.results), list(round_.results.values())
        self._model.update(self.task, *measured)
        for callback in self._context.callbacks:
            callback(self.task, *measured)
        if round_.is_proposed:
            self._strategy.notify_runner_results(*measured)
            self.best_by_round.append(self.best_us or inf)

    def _note_uncheckable(self, result: Measurement) -> None:
        """It is no fault of the candidate, so nothing is stored."""
        self._trials_without_room += 1
        may_pass = (result.error or "").startswith(NO_ROOM) and self._trials_without_room < _TRIALS_WITHOUT_ROOM
        if self._can_be_checked and not may_pass:
            warnings.warn(f"{self.task.name} is not searched, as {result.error}", stacklevel=1)
            self._can_be_checked, self.is_done = False, True

    def _add_trial(self, source: str, candidate: Candidate, result: Measurement) -> None:
        """The model has not heard of this result yet, so its prediction is a fair one."""
        expected = WholeCostModel(self._model).expected_us(self.task, [candidate]) if source == "search" else []
        predicted_us = next(iter(expected), None)
        record = record_of(source, candidate, result)
        self._log.add(replace(record, features=learnt_row(candidate), predicted_us=predicted_us))
        self.trials, self._needs_finals, self._trials_without_room = self.trials + 1, True, 0
        if result.time_us and result.time_us * _GAIN < self._last_gain[1]:
            self._last_gain = self.trials, result.time_us

    def finals(self) -> list[Job]:
        """Times taken minutes apart are not comparable, so the best few meet their rivals in one run."""
        self.is_judged = True
        if self._needs_finals and self.best_us:
            return self._comparison(finalists(self.task, self._history, self._log.winner()), is_final=True)
        return []

    def _comparison(self, sources: dict[Candidate, str], is_final: bool) -> list[Job]:
        """One that `is_final` has all the kernels that could win."""
        entrants: list[Lowered | None] = [*_kernels(list(sources))]
        if self._with_library:
            entrants.append(None)
        trials_before = self.trials
        if len(entrants) < 2:
            self._needs_finals &= not is_final
            return []

        def take(results: Sequence[Measurement] | None) -> list[Job]:
            if results is not None:
                # A trial that came in meanwhile has met none of these, and a winner would hide that.
                self._judge(sources, results, names_winner=is_final and self.trials == trials_before)
            return []

        def measure(builds: Sequence[BuildResult]) -> list[Measurement]:
            return self._runner.run(self.task, entrants)

        unbuilt = _kernels([candidate for candidate in sources if candidate.fingerprint not in self._built])
        return [Job(self.task, self._builder, self._runner, unbuilt, measure, take, lambda: True, is_trial=False)]

    def _judge(self, sources: dict[Candidate, str], results: Sequence[Measurement], names_winner: bool) -> None:
        library = results[-1] if self._with_library else None
        if library and not _is_uncheckable(library):
            self._log.add(Record("library", None, None, library))
        for (candidate, source), result in zip(sources.items(), results):
            if result.time_us is None and not _is_uncheckable(result):  # it passed once, by luck
                self._log.add(record_of(source, candidate, result))
        if names_winner:
            self._needs_finals = False
            is_fair = not any(map(_is_uncheckable, results[: len(sources)]))  # or the best may have been left out
            if is_fair and (winner := winner_among(sources, results, library)):
                self._log.set_winner(winner)

    def finish(self) -> TuneResult:
        if self._is_searching:
            self._strategy.post_tuning()
        roofline_us = vars(self).get("least_us") or None
        with suppress(MachineError):  # the search has said so
            self._log.note_use(self._with_library, roofline_us)
        result = self._log.result(self._library)
        result = replace(result, trials=self.trials, roofline_us=roofline_us or result.roofline_us)
        if self._is_default_suspect and result.source == "default" and result.generated_us is None:
            return replace(result, source="library", error="the budget ran out during the default schedule's trial")
        return result


def _kernels(candidates: Sequence[Candidate]) -> list[Lowered]:
    return [candidate.lowering for candidate in candidates if isinstance(candidate.lowering, Lowered)]


def _is_uncheckable(result: Measurement) -> bool:
    return (result.error or "").startswith(UNCHECKABLE)
