"""Shares one allowance of time and trials among tasks."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch_autosched.lowering.lowered import Lowered
from torch_autosched.search.choice import TuneResult
from torch_autosched.search.context import TuneContext
from torch_autosched.search.database import Database
from torch_autosched.search.measure.builder import shared_builder
from torch_autosched.search.measure.runner import shared_runner
from torch_autosched.search.model.cost_model import LightGbmModel
from torch_autosched.search.optimizer import ROUND_SIZE, TaskOptimizer
from torch_autosched.search.strategy.evolutionary import EvolutionarySearch
from torch_autosched.search.task import Task

_FINAL_S = (0.25, 0.7)  # what comparing the finalists takes, for a task that was not searched and one that was
_MOST_FINAL_SHARE = 0.3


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


def tune_tasks(
    contexts: Sequence[TuneContext],
    budget: Budget,
    database: Database,
    library: bool,
    on_progress: Callable[[Task, int], None] = lambda task, trials: None,
) -> list[TuneResult]:
    """Time each task's default schedule, then give round after round to the task that promises the most."""
    start = time.monotonic()
    model = LightGbmModel(contexts[0].seed if contexts else 0)
    optimizers = [TaskOptimizer(_completed(context, database, model), library) for context in contexts]

    def trials_left() -> int:
        return sys.maxsize if budget.trials is None else budget.trials - sum(o.trials for o in optimizers)

    def deadline() -> float:
        if budget.seconds is None:
            return float("inf")
        final = sum(_FINAL_S[optimizer.trials > 1] for optimizer in optimizers if optimizer.trials)
        return start + budget.seconds - min(final, _MOST_FINAL_SHARE * budget.seconds)

    def can_go_on() -> bool:
        return trials_left() > 0 and time.monotonic() < deadline()

    def report(optimizer: TaskOptimizer) -> None:
        on_progress(optimizer.task, sum(other.trials for other in optimizers))

    pairs = sorted(zip(optimizers, contexts), key=lambda pair: -pair[0].task.work)
    for first in range(0, len(pairs), ROUND_SIZE):
        batch = pairs[first : first + ROUND_SIZE] if can_go_on() else []
        defaults = [(o, c, candidate) for o, c in batch if (candidate := o.missing_default())][: trials_left()]
        shared = [
            c.lowering for _, context, c in defaults if context.builder is None and isinstance(c.lowering, Lowered)
        ]
        shared_builder().build(shared)  # across tasks, to keep every core busy
        for optimizer, _, candidate in defaults:
            if can_go_on():
                optimizer.measure_default(candidate)
                report(optimizer)

    while can_go_on() and (waiting := [optimizer for optimizer in optimizers if not optimizer.is_done]):
        optimizer = max(waiting, key=_promise)
        optimizer.search_round(trials_left(), deadline())
        report(optimizer)

    results = []
    for optimizer in optimizers:
        results.append(optimizer.finish())
        report(optimizer)
    return results


def _promise(optimizer: TaskOptimizer) -> float:
    """The model time that another round may save: mostly by the task's share, partly by its recent gain."""
    rounds, best = optimizer.best_by_round, optimizer.best_us
    if best is None:  # nothing works yet: try a little, but do not sink the budget here
        return float("inf") if not rounds else 0.0
    recent_gain = min(rounds[-2] - best, best) if len(rounds) > 1 else 0.0
    return optimizer.task.count * (0.2 * recent_gain + 0.8 * best / (len(rounds) + 1) ** 2)


def _completed(context: TuneContext, database: Database, model: LightGbmModel) -> TuneContext:
    return replace(
        context,
        search_strategy=EvolutionarySearch() if context.search_strategy is None else context.search_strategy.clone(),
        cost_model=model if context.cost_model is None else context.cost_model,
        database=database if context.database is None else context.database,
        builder=shared_builder() if context.builder is None else context.builder,
        runner=shared_runner() if context.runner is None else context.runner,
    )
