"""Tunes one task, a round at a time."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.lowering.lowered import Lowered
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.choice import TuneResult, choose, library_competes, replay
from torch_autosched.search.context import TuneContext
from torch_autosched.search.database import Record, Winner, best_records
from torch_autosched.search.measure.results import UNCHECKABLE, Measurement
from torch_autosched.search.measure.screening import flaw
from torch_autosched.search.space.default import default_schedule

ROUND_SIZE = 8
_EMPTY_ROUNDS = 3
_FINALISTS = 4
_CLOSE = 1.3  # a candidate measured within this of the best may only have been unlucky
_NOISE = 1.01  # a tie goes to the default schedule
_RELEARNED = 128


class TaskOptimizer:
    """`context` has every part filled in."""

    def __init__(self, context: TuneContext, library: bool) -> None:
        assert context.search_strategy and context.cost_model and context.database
        assert context.builder and context.runner
        self.task = context.task
        self._context = context
        self._strategy, self._model, self._database = context.search_strategy, context.cost_model, context.database
        self._builder, self._runner = context.builder, context.runner
        self._library = library
        self._records = self._database.records(self.task)
        self._reused = len(self._records)
        self._is_searching = False
        self._empty_rounds = 0
        self._flaw: LoweringError | None = None  # of the first design space, as it was generated
        self.is_done = False
        self.trials = 0
        self.best_by_round: list[float] = []

    @property
    def best_us(self) -> float | None:
        return min(
            (r.measurement.time_us for r in self._records if r.trace_json and r.measurement.time_us), default=None
        )

    def missing_default(self) -> Candidate | None:
        """The default schedule, unless it has already been timed."""
        try:
            candidate = Candidate(default_schedule(self.task))
        except LoweringError:
            return None
        is_known = any(r.fingerprint == candidate.fingerprint and r.measurement.time_us for r in self._records)
        return None if is_known else candidate

    def measure_default(self, candidate: Candidate) -> None:
        self._measure([candidate], "default", float("inf"))

    def search_round(self, trials_left: int, deadline: float) -> None:
        if not self._is_searching:
            self._begin_search(trials_left)
        proposed = self._strategy.generate_measure_candidates()
        known = {record.fingerprint for record in self._records}
        wrapped = [Candidate(item) if isinstance(item, Schedule) else item for item in proposed or ()]
        new = list({c.fingerprint: c for c in wrapped if c.fingerprint not in known}.values())[:trials_left]
        if new:
            self._strategy.notify_runner_results(*self._measure(new, "search", deadline))
        self._empty_rounds = 0 if new else self._empty_rounds + 1
        self.is_done |= proposed is None or self._empty_rounds >= _EMPTY_ROUNDS
        if self._empty_rounds >= _EMPTY_ROUNDS and self._flaw and all(r.source != "search" for r in self._records):
            warnings.warn(f"no candidate for {self.task.name} could be built: {self._flaw}", stacklevel=1)
        self.best_by_round.append(self.best_us or float("inf"))

    def _begin_search(self, max_trials: int) -> None:
        earlier = [record for record in self._records[: self._reused] if record.trace_json][-_RELEARNED:]
        for record in earlier:
            with suppress(ScheduleError):
                assert record.trace is not None
                self._model.update(
                    self.task, [Candidate(record.trace.apply(Schedule(self.task)))], [record.measurement]
                )
        self._strategy.initialize(self._context)
        spaces = self._context.generate_design_spaces()
        self._strategy.pre_tuning(max_trials, min(ROUND_SIZE, max_trials), spaces, self._database, self._model)
        if isinstance(first := Candidate(spaces[0]).lowering, LoweringError):
            self._flaw = first
        self._is_searching = True

    def _measure(
        self, candidates: Sequence[Candidate], source: str, deadline: float
    ) -> tuple[Sequence[Candidate], list[Measurement]]:
        """Build all, then time one by one: a compiler at work would spoil the timings."""
        kernels = {c: c.lowering for c in candidates if isinstance(c.lowering, Lowered)}
        builds = dict(zip(kernels, self._builder.build(list(kernels.values()))))
        for candidate, built in builds.items():
            candidate.resources = built.resources
        if any(built.resources for built in builds.values()):  # the model knows more now, and time may run out
            scores = dict(zip(candidates, self._model.predict(self.task, candidates)))
            candidates = sorted(candidates, key=lambda candidate: -scores[candidate])
        results: list[Measurement] = []
        for candidate in candidates:
            if results and time.monotonic() > deadline:
                break
            if not isinstance(candidate.lowering, Lowered):
                result = Measurement(None, 0.0, f"cannot be lowered: {candidate.lowering}")
            elif error := (built := builds[candidate]).error or (source == "search" and flaw(candidate)):
                result = Measurement(None, built.elapsed_s, error)
            else:
                (result,) = self._runner.run(self.task, [candidate.lowering])
                result = replace(result, elapsed_s=result.elapsed_s + built.elapsed_s)
            if result.error and result.error.startswith(UNCHECKABLE):
                warnings.warn(f"{self.task.name} is not searched, as {result.error}", stacklevel=1)
                self.is_done = True
                break
            self._add(Record(source, json.dumps(candidate.trace.as_json()), candidate.fingerprint, result))
            self.trials += 1
            results.append(result)
        self._model.update(self.task, candidates[: len(results)], results)
        for callback in self._context.callbacks:
            callback(self.task, candidates[: len(results)], results)
        return candidates[: len(results)], results

    def _add(self, record: Record) -> None:
        self._database.add(self.task, record)
        self._records.append(record)

    def finish(self) -> TuneResult:
        if self._is_searching:
            self._strategy.post_tuning()
        with_library = library_competes(self.task, self._library)
        if self.trials or (with_library and self.best_us and all(r.source != "library" for r in self._records)):
            self._compare_finalists(with_library)
        return choose(self.task, self._database, self._library, self.trials, self._reused)

    def _compare_finalists(self, with_library: bool) -> None:
        """Times taken minutes apart are not comparable, so the best few meet their rivals in one run."""
        best = best_records(self._database, self.task, _FINALISTS)
        close = [r for r in best if (r.measurement.time_us or 0) <= _CLOSE * (self.best_us or 0)]
        defaults = [r for r in self._records if r.source == "default" and r.measurement.time_us][-1:]
        finalists: dict[str, tuple[str, Candidate]] = {}
        with suppress(ScheduleError, LoweringError):
            if holder := self._database.winner(self.task):
                candidate = Candidate(replay(self.task, holder.trace))
                finalists[candidate.fingerprint] = (holder.source, candidate)
        for record in close + defaults:
            with suppress(ScheduleError, LoweringError):
                candidate = Candidate(replay(self.task, record.trace))
                finalists[candidate.fingerprint] = (record.source, candidate)

        kernels = [c.lowering for _, c in finalists.values() if isinstance(c.lowering, Lowered)]
        if not with_library and len(kernels) < 2:
            return
        self._builder.build(kernels)
        results = self._runner.run(self.task, [*kernels, *[None] * with_library])
        library_us = results[-1].time_us if with_library else None
        if with_library:
            self._add(Record("library", None, None, results[-1]))
        timed = [(r.time_us, source, c) for r, (source, c) in zip(results, finalists.values()) if r.time_us]
        if timed:
            time_us, source, candidate = min(timed, key=lambda e: e[0] * (1 if e[1] == "default" else _NOISE))
            default_us = next((time_us for time_us, source, _ in reversed(timed) if source == "default"), None)
            self._database.set_winner(self.task, Winner(source, candidate.trace, time_us, default_us, library_us))
