"""The schedule that runs when nothing has been measured."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from math import prod

from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.model.analytic import estimate_us, footprints
from torch_autosched.search.space.generator import RuleSpace
from torch_autosched.search.task import Task

_GAIN = 1.05  # the analytic model is rough, so the rules' guess stands unless it sees this much to gain
_WORTH_REFINING = 2.0
_MOST_MOVES = 8

Scored = tuple[float, Schedule]


def default_schedule(task: Task) -> Schedule:
    """The first of the rules' guesses that can run. For a GPU, the analytic model improves and ranks them."""
    spaces, failure = RuleSpace().generate(task), None
    for space in _by_estimate(spaces) if task.target.is_triton else spaces:
        try:
            lower(space.mod)
        except LoweringError as error:
            failure = failure or error
        else:
            assert space.trace is not None
            return space.trace.simplified().apply(Schedule(task))
    raise LoweringError(f"no design space of {task.name} can run on {task.target.kind}: {failure}")


def _by_estimate(spaces: list[Schedule]) -> list[Schedule]:
    guesses = [(_cost(space), space) for space in spaces]
    bar = _WORTH_REFINING * min(cost for cost, _ in guesses)
    ranked = [
        (cost * (_GAIN if position else 1), schedule)
        for position, guess in enumerate(guesses)
        for cost, schedule in (_descent(guess) if not position or estimate_us(guess[1].mod) <= bar else [guess])
    ]
    return [schedule for _, schedule in sorted(ranked, key=lambda pair: pair[0])]


def _cost(schedule: Schedule) -> float:
    """What does not fit costs by how much it overflows, so that a descent finds its way to what does."""
    gpu, kernels = schedule.task.target.gpu, footprints(schedule.mod)
    overflow = prod(
        max(k.registers / k.most_registers(gpu), 1) * max(k.shared_bytes / gpu.shared_bytes, 1) for k in kernels
    )
    return sum(kernel.microseconds(gpu) for kernel in kernels) * (1 if overflow == 1 else 100 * overflow**4)


def _descent(start: Scored) -> list[Scored]:
    """Each schedule on the way down, taking one decision at a time to the next candidate."""
    path = [start]
    while len(path) <= _MOST_MOVES:
        cost, schedule = path[-1]
        best = min(((_cost(other), other) for other in _neighbours(schedule)), key=lambda pair: pair[0], default=None)
        if best is None or best[0] * _GAIN > cost:
            break
        path.append(best)
    return path


def _neighbours(schedule: Schedule) -> Iterator[Schedule]:
    assert schedule.trace is not None
    trace: Trace = schedule.trace.simplified()
    for position, decision in trace.decisions.items():
        for other in (decision - 1, decision + 1):
            if 0 <= other < len(trace.instructions[position].attrs["candidates"]):
                with suppress(ScheduleError):
                    yield trace.with_decision(position, other).apply(Schedule(schedule.task, error_render_level="none"))
