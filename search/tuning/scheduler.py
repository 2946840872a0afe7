"""Shares one allowance of time and trials among tasks."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from torch_autosched.lowering.errors import surviving
from torch_autosched.search.context import TuneContext
from torch_autosched.search.measure.results import WholeRunner, Workers
from torch_autosched.search.measure.workers.waiting import OutOfTime, giving_up_at
from torch_autosched.search.model.cost_model import LightGbmModel
from torch_autosched.search.store.interface import Database, Store, as_store
from torch_autosched.search.strategy.evolutionary import EvolutionarySearch
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult
from torch_autosched.search.tuning.contests import Contest
from torch_autosched.search.tuning.jobs import Job
from torch_autosched.search.tuning.optimizer import TaskOptimizer
from torch_autosched.search.tuning.pipeline import Pipeline

_DEFAULTS_AT_ONCE = 8
_MOST_FINAL_SHARE = 0.3
_GRACE = 1.03  # of the budget, after which a build or a run is abandoned
_FINALS_SLACK = 1.5  # the runner times trials between the finals
_REMEMBERED = 4096


@dataclass
class Budget:
    """What is left to spend. None is no limit."""

    seconds: float | None
    trials: int | None

    @property
    def is_spent(self) -> bool:
        return any(limit is not None and limit <= 0 for limit in (self.seconds, self.trials))

    def spend(self, seconds: float, trials: int) -> None:
        self.seconds = None if self.seconds is None else self.seconds - seconds
        self.trials = None if self.trials is None else self.trials - trials

    def half(self) -> Budget:
        return Budget(self.seconds and self.seconds / 2, self.trials and (self.trials + 1) // 2)


def _expected_gain(optimizer: TaskOptimizer) -> float:
    """The model time that another round may save: mostly by the way to its roofline, partly by its recent gain."""
    rounds, best = optimizer.best_by_round, optimizer.best_us
    if best is None and optimizer.trials_under_way:  # nothing is known yet: it only gets builders that would be idle
        return -(optimizer.rounds_begun + 1) / optimizer.task.work
    if best is None:  # nothing works yet: try a little, but do not sink the budget here
        return inf if not rounds else 0.0
    recent_gain = min(rounds[-2] - best, best) if len(rounds) > 1 else 0.0
    headroom = max(best - optimizer.least_us, 0.02 * best)
    chance = min(1.0, (optimizer.library_us or best) / best) ** 3  # gains count only once the library is beaten
    chance *= optimizer.chance_of_use()
    return optimizer.task.count * chance * (0.2 * recent_gain + 0.8 * headroom / (optimizer.rounds_begun + 1) ** 1.5)


# The task that one of these ranks highest gets the next round.
SCHEDULERS: dict[str, Callable[[TaskOptimizer], float]] = {
    "gain": _expected_gain,
    "round_robin": lambda optimizer: -optimizer.rounds_begun,
}


@dataclass(frozen=True)
class Policy:
    library: bool
    scheduler: str
    early_stop: bool


def tune_tasks(
    contexts: Sequence[TuneContext],
    budget: Budget,
    database: Database,
    policy: Policy,
    workers: Workers,
    on_progress: Callable[[Task, int], None] = lambda task, trials: None,
    contests: Sequence[Contest] = (),
) -> list[TuneResult]:
    """Time each task's default schedule, give out rounds until the budget is spent, and compare the finalists.

    The challengers of the `contests` get fewer rounds as they fall behind.
    """
    start = time.monotonic()
    store = as_store(database)
    model = _warm_model(contexts, store)
    completed = [_completed(context, database, model, workers) for context in contexts]
    optimizers = [
        TaskOptimizer(whole, policy.library, store.keeps_samples and not (given.cost_model or given.database))
        for whole, given in zip(completed, contexts)
    ]
    _weigh_challengers(optimizers, contests)
    with ExitStack() as stack:
        for runner in dict.fromkeys(WholeRunner(context.runner) for context in completed if context.runner is not None):
            stack.enter_context(runner.searching({c.task.target for c in completed if c.runner is runner.part}))
        _Search(optimizers, start, budget, policy, on_progress).run()
    results = [optimizer.finish() for optimizer in optimizers]
    if not any(result.trials for result in results) and any(not (r.time_us or r.error) for r in results):
        warnings.warn("the search ended before its first trial, so nothing was tuned", stacklevel=1)
    return results


def _weigh_challengers(optimizers: Sequence[TaskOptimizer], contests: Sequence[Contest]) -> None:
    by_task = {optimizer.task.identity: optimizer for optimizer in optimizers}
    holders = {task.identity for contest in contests for task in contest.holders}

    def best_us(task: Task) -> float | None:
        optimizer = by_task.get(task.identity)
        return min(filter(None, (optimizer.best_us, optimizer.library_us)), default=None) if optimizer else None

    for contest in contests:
        for identity in {task.identity for task in contest.challengers}.intersection(by_task) - holders:
            by_task[identity].chance_of_use = partial(contest.challengers_chance, best_us)


class _Search:
    def __init__(
        self,
        optimizers: Sequence[TaskOptimizer],
        start: float,
        budget: Budget,
        policy: Policy,
        on_progress: Callable[[Task, int], None],
    ) -> None:
        self._optimizers = sorted(optimizers, key=lambda optimizer: -optimizer.task.work)
        self._budget, self._policy, self._on_progress = budget, policy, on_progress
        self._seconds = inf if budget.seconds is None else budget.seconds
        self._end, self._latest_end = start + self._seconds, start + _GRACE * self._seconds
        self._trials_end = self._end
        self._closed: set[TaskOptimizer] = set()  # they get no more rounds, so that their finals can begin
        # Looking ahead buys trials, each of which is chosen on older news. Without a clock, that is only a loss.
        self._pipeline = Pipeline(self._is_wanted, self._report, looks_ahead=self._seconds < inf)

    def run(self) -> None:
        with giving_up_at(self._latest_end), suppress(OutOfTime), surviving("the search stops early"), self._pipeline:
            self._try_defaults()
            self._give_out_rounds()
            for optimizer in self._optimizers:
                self._hold_finals(optimizer)
            self._pipeline.finish()

    def _try_defaults(self) -> None:
        batch: list[Job] = []
        for optimizer in self._optimizers:
            if self._can_go_on():
                batch += optimizer.default_trial()
            if len(batch) == _DEFAULTS_AT_ONCE or not optimizer.task.target.is_on_host:
                self._pipeline.submit(batch)
                self._pipeline.take_finished()
                batch = []
        self._pipeline.submit(batch)

    def _give_out_rounds(self) -> None:
        while True:
            self._pipeline.take_finished()
            self._begin_early_finals()
            ready = [optimizer for optimizer in self._optimizers if self._is_open(optimizer) and optimizer.can_propose]
            if self._can_go_on() and ready and self._pipeline.has_room:
                chosen = max(ready, key=SCHEDULERS[self._policy.scheduler])
                self._pipeline.submit(chosen.next_round(self._trials_left()))
            elif self._pipeline.is_idle:
                return
            else:
                self._pipeline.take_finished(waits=True)

    def _begin_early_finals(self) -> None:
        """On a GPU the least promising tasks end first, and are compared while the builders work for the others."""
        if not (overlapping := [optimizer for optimizer in self._optimizers if not optimizer.task.target.is_on_host]):
            return
        still_open = list(filter(self._is_open, overlapping)) if self._seconds < inf else []
        left_s = self._end - time.monotonic() - self._pipeline.seconds_until_built
        while still_open and _FINALS_SLACK * sum(optimizer.finals_seconds for optimizer in still_open) > left_s:
            self._closed.add(least := min(still_open, key=SCHEDULERS[self._policy.scheduler]))
            still_open.remove(least)
        has_time = self._has_time_for_trials()
        for optimizer in overlapping:
            # One slow build must not hold up the finals. Its trial is dropped.
            if not self._is_open(optimizer) and (not optimizer.trials_under_way or not has_time):
                self._hold_finals(optimizer)

    def _hold_finals(self, optimizer: TaskOptimizer) -> None:
        if not optimizer.is_judged and time.monotonic() + optimizer.finals_seconds < self._latest_end:
            self._pipeline.submit(optimizer.finals())

    def _is_open(self, optimizer: TaskOptimizer) -> bool:
        has_converged = self._policy.early_stop and optimizer.has_converged
        return not (optimizer.is_done or optimizer.is_judged or has_converged or optimizer in self._closed)

    def _trials_left(self) -> int:
        begun = sum(optimizer.trials + optimizer.trials_under_way for optimizer in self._optimizers)
        return sys.maxsize if self._budget.trials is None else self._budget.trials - begun

    def _can_go_on(self) -> bool:
        return self._has_time_for_trials() and self._trials_left() > 0

    def _has_time_for_trials(self) -> bool:
        finals = sum(optimizer.finals_seconds for optimizer in self._optimizers) if self._seconds < inf else 0
        self._trials_end = self._end - min(finals, _MOST_FINAL_SHARE * self._seconds)
        return time.monotonic() < self._trials_end

    def _is_wanted(self, job: Job) -> bool:
        return job.is_needed() and (not job.is_trial or time.monotonic() < self._trials_end)

    def _report(self, job: Job) -> None:
        self._on_progress(job.task, sum(optimizer.trials for optimizer in self._optimizers))


def _warm_model(contexts: Sequence[TuneContext], store: Store) -> LightGbmModel:
    """The model that the tasks share, which has learnt from earlier runs."""
    model = LightGbmModel(contexts[0].seed if contexts else 0)
    for target in {context.task.target.key for context in contexts}:
        own = [context.task.key for context in contexts if context.task.target.key == target]
        model.remember(target, store.samples(target, own, _REMEMBERED))
    return model


def _completed(context: TuneContext, database: Database, model: LightGbmModel, workers: Workers) -> TuneContext:
    given, settings = context.search_strategy, tuner_for(context.task.target).evolution
    return replace(
        context,
        search_strategy=EvolutionarySearch(**settings) if given is None else given.clone(),
        cost_model=model if context.cost_model is None else context.cost_model,
        database=database if context.database is None else context.database,
        builder=workers.builder if context.builder is None else context.builder,
        runner=workers.runner if context.runner is None else context.runner,
    )
