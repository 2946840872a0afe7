"""The schedule that runs when nothing has been measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.model import prior
from torch_autosched.search.space.generator import RuleSpace
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task

_MOST_MOVES = 8

Scored = tuple[float, Schedule]


def default_schedule(task: Task, predicts: bool = True) -> Schedule:
    """The first of the rules' guesses that can run. If it `predicts`, the prior improves and ranks them first."""
    spaces, failure = RuleSpace().generate(task), None
    is_predicted = predicts and tuner_for(task.target).is_worth_predicting(task)
    for space in chain(_Descent(task).ranked(spaces) if is_predicted else spaces, map(_with_sums_in_memory, spaces)):
        try:
            lower(space.mod)
        except LoweringError as error:
            failure = failure or error
        else:
            assert space.trace is not None
            return space.trace.simplified().apply(Schedule(task))
    raise LoweringError(f"no design space of {task.name} can run on {task.target.kind}: {failure}")


def _with_sums_in_memory(space: Schedule) -> Schedule:
    """A last resort, for a tile of results that is too large to keep, or whose extent lowering cannot make out."""
    space = space.copy()
    for block in space.state.blocks:
        if as_contraction(block.compute):
            with suppress(ScheduleError):
                space.set_scope(space.get_block(block.name), 0, "global")
    return space


class _Descent:
    """Takes one decision at a time to its next candidate, for as long as the predicted time falls."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._tuner = tuner_for(task.target)
        self._prior = self._tuner.prior_name(task.target.key)
        self._is_learnt = prior.packaged_trees(self._prior) is not None
        # An analytic estimate alone is rough: it must see more to gain, and a poor guess may yet be the best.
        self._least_gain, self._worth_refining = (1.01, 1.1) if self._is_learnt else (1.05, 2.0)

    def ranked(self, spaces: list[Schedule]) -> list[Schedule]:
        guesses = self._scored(spaces)
        bar, ranked = self._worth_refining * min(cost for cost, _ in guesses), []
        for position, (guess, time) in enumerate(zip(guesses, self._times(spaces))):
            path = self._descend(guess) if not position or time <= bar else [guess]
            ranked += [(cost * (self._least_gain if position else 1), schedule) for cost, schedule in path]
        return [schedule for _, schedule in sorted(ranked, key=lambda pair: pair[0])]

    def _descend(self, start: Scored) -> list[Scored]:
        """Each schedule on the way down."""
        path = [start]
        while len(path) <= _MOST_MOVES and (neighbours := list(_neighbours(path[-1][1]))):
            best = min(self._scored(neighbours), key=lambda pair: pair[0])
            if best[0] * self._least_gain > path[-1][0]:
                break
            path.append(best)
        return path

    def _times(self, schedules: Sequence[Schedule]) -> list[float]:
        """In no particular unit."""
        rows = np.array([self._tuner.features(sch.mod) for sch in schedules])
        return np.exp(-prior.log_speeds(self._prior, rows)).tolist()

    def _scored(self, schedules: Sequence[Schedule]) -> list[Scored]:
        return [(time * self._tuner.overflow_penalty(sch), sch) for time, sch in zip(self._times(schedules), schedules)]


def _neighbours(schedule: Schedule) -> Iterator[Schedule]:
    assert schedule.trace is not None
    trace: Trace = schedule.trace.simplified()
    for position, decision in trace.decisions.items():
        for other in (decision - 1, decision + 1):
            if 0 <= other < len(trace.instructions[position].attrs["candidates"]):
                with suppress(ScheduleError):
                    yield trace.with_decision(position, other).apply(Schedule(schedule.task, error_render_level="none"))
