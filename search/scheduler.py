"""Shares one allowance of time and trials among tasks."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

from torch_autosched.lowering.errors import surviving
from torch_autosched.search.choice import TuneResult
from torch_autosched.search.context import TuneContext
from torch_autosched.search.database import SqliteDatabase
from torch_autosched.search.measure.results import Workers
from torch_autosched.search.measure.waiting import OutOfTime, giving_up_at
from torch_autosched.search.model.cost_model import LightGbmModel
from torch_autosched.search.optimizer import TaskOptimizer, build_all
from torch_autosched.search.records import Database
from torch_autosched.search.strategy.evolutionary import EvolutionarySearch
from torch_autosched.search.task import Task

_DEFAULTS_AT_ONCE = 8
_MOST_FINAL_SHARE = 0.3
_GRACE = 1.03  # of the budget, after which a build or a run is abandoned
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
    if best is None:  # nothing works yet: try a little, but do not sink the budget here
        return inf if not rounds else 0.0
    recent_gain = min(rounds[-2] - best, best) if len(rounds) > 1 else 0.0
    headroom = max(best - optimizer.least_us, 0.02 * best)
    chance = min(1.0, (optimizer.library_us or best) / best) ** 3  # gains count only once the library is beaten
    return optimizer.task.count * chance * (0.2 * recent_gain + 0.8 * headroom / (len(rounds) + 1) ** 1.5)


# The task that one of these ranks highest gets the next round.
SCHEDULERS: dict[str, Callable[[TaskOptimizer], float]] = {
    "gain": _expected_gain,
    "round_robin": lambda optimizer: -len(optimizer.best_by_round),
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
) -> list[TuneResult]:
    """Time each task's default schedule, give out rounds until the budget is spent, and compare the finalists."""
    start, seconds = time.monotonic(), inf if budget.seconds is None else budget.seconds
    model, is_taught = _warm_model(contexts, database)
    optimizers = [
        TaskOptimizer(
            _completed(c, database, model, workers), policy.library, is_taught and not (c.cost_model or c.database)
        )
        for c in contexts
    ]

    def trials_left() -> int:
        return sys.maxsize if budget.trials is None else budget.trials - sum(o.trials for o in optimizers)

    def deadline() -> float:
        finals = sum(optimizer.finals_seconds for optimizer in optimizers) if seconds < inf else 0
        return start + seconds - min(finals, _MOST_FINAL_SHARE * seconds)

    def can_go_on() -> bool:
        return trials_left() > 0 and time.monotonic() < deadline()

    def is_open(optimizer: TaskOptimizer) -> bool:
        return not optimizer.is_done and not (policy.early_stop and optimizer.has_converged)

    def report(optimizer: TaskOptimizer) -> None:
        on_progress(optimizer.task, sum(other.trials for other in optimizers))

    pairs = sorted(zip(optimizers, contexts), key=lambda pair: -pair[0].task.work)
    with giving_up_at(start + _GRACE * seconds), suppress(OutOfTime), surviving("the search stops early"):
        for first in range(0, len(pairs), _DEFAULTS_AT_ONCE):
            batch = (pair for pair in pairs[first : first + _DEFAULTS_AT_ONCE] if can_go_on())
            defaults = [(o, c, candidate) for o, c in batch if (candidate := o.missing_default())][: trials_left()]
            builds = build_all(workers.builder, (c for _, context, c in defaults if context.builder is None))  # at once
            for optimizer, _, candidate in defaults:
                if can_go_on():
                    optimizer.measure_default(candidate, {candidate: builds[candidate]} if candidate in builds else {})
                    report(optimizer)

        while can_go_on() and (waiting := [optimizer for optimizer, _ in pairs if is_open(optimizer)]):
            optimizer = max(waiting, key=SCHEDULERS[policy.scheduler])
            optimizer.search_round(trials_left(), deadline())
            report(optimizer)

        for optimizer, _ in pairs:
            if time.monotonic() + optimizer.finals_seconds < start + _GRACE * seconds:
                optimizer.compare_finalists()
                report(optimizer)
    return [optimizer.finish() for optimizer in optimizers]


def _warm_model(contexts: Sequence[TuneContext], database: Database) -> tuple[LightGbmModel, bool]:
    """The model that the tasks share, and whether it could learn from the database's earlier runs."""
    model = LightGbmModel(contexts[0].seed if contexts else 0)
    if not isinstance(database, SqliteDatabase):
        return model, False
    for target in {context.task.target.key for context in contexts}:
        own = [context.task.key for context in contexts if context.task.target.key == target]
        model.remember(target, database.samples(target, own, _REMEMBERED))
    return model, True


def _completed(context: TuneContext, database: Database, model: LightGbmModel, workers: Workers) -> TuneContext:
    return replace(
        context,
        search_strategy=EvolutionarySearch() if context.search_strategy is None else context.search_strategy.clone(),
        cost_model=model if context.cost_model is None else context.cost_model,
        database=database if context.database is None else context.database,
        builder=workers.builder if context.builder is None else context.builder,
        runner=workers.runner if context.runner is None else context.runner,
    )
