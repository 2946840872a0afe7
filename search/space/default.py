"""The schedule that runs when nothing has been measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.model import prior
from torch_autosched.search.space.generator import RuleSpace
from torch_autosched.search.space.postprocs import FitsRegisters
from torch_autosched.search.targets.features import features
from torch_autosched.search.targets.gpu.estimate import footprints
from torch_autosched.search.task import Task

_FEWEST_CPU_FLOPS = 1 << 22  # less work is not worth the time that predicting takes
_MOST_MOVES = 8

Scored = tuple[float, Schedule]


def default_schedule(task: Task, predicts: bool = True) -> Schedule:
    """The first of the rules' guesses that can run. If it `predicts`, the prior improves and ranks them first."""
    spaces, failure = RuleSpace().generate(task), None
    is_predicted = predicts and (task.target.is_triton or task.program.flops >= _FEWEST_CPU_FLOPS)
    for space in _Descent(task).ranked(spaces) if is_predicted else spaces:
        try:
            lower(space.mod)
        except LoweringError as error:
            failure = failure or error
        else:
            assert space.trace is not None
            return space.trace.simplified().apply(Schedule(task))
    raise LoweringError(f"no design space of {task.name} can run on {task.target.kind}: {failure}")


class _Descent:
    """Takes one decision at a time to its next candidate, for as long as the predicted time falls."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._prior = task.target.gpu.arch if task.target.is_triton else "cpu"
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
        return np.exp(-prior.log_speeds(self._prior, np.array([features(sch.mod) for sch in schedules]))).tolist()

    def _scored(self, schedules: Sequence[Schedule]) -> list[Scored]:
        return [(time * _penalty(sch), sch) for time, sch in zip(self._times(schedules), schedules)]


def _penalty(schedule: Schedule) -> float:
    """What does not fit a GPU costs by how much it overflows, so that a descent finds its way to what does."""
    if not schedule.task.target.is_triton:
        return 1 if FitsRegisters().apply(schedule) else 100
    gpu, kernels = schedule.task.target.gpu, footprints(schedule.mod)
    overflow = prod(
        max(k.registers / k.most_registers(gpu), 1) * max(k.shared_bytes / gpu.shared_bytes, 1) for k in kernels
    )
    return 1 if overflow == 1 else 100 * overflow**4


def _neighbours(schedule: Schedule) -> Iterator[Schedule]:
    assert schedule.trace is not None
    trace: Trace = schedule.trace.simplified()
    for position, decision in trace.decisions.items():
        for other in (decision - 1, decision + 1):
            if 0 <= other < len(trace.instructions[position].attrs["candidates"]):
                with suppress(ScheduleError):
                    yield trace.with_decision(position, other).apply(Schedule(schedule.task, error_render_level="none"))
