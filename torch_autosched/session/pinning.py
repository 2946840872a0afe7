"""The option `schedules`: tasks that must use the user's own trace or schedule function."""

from __future__ import annotations

from collections.abc import Callable

from torch_autosched.lowering.errors import AutoschedError, CompileError, LoweringError, ScheduleError
from torch_autosched.lowering.runtime.kernel import build
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult


def pinned(task: Task, given: Trace | Callable[[Schedule], object], seed: int) -> TuneResult:
    """What goes wrong here is the user's to see, and so is not worked around."""
    schedule = Schedule(task, seed)
    try:
        returned = given.apply(schedule) if isinstance(given, Trace) else given(schedule)
        schedule = returned if isinstance(returned, Schedule) else schedule
        if schedule.task is not task:
            raise ScheduleError("its function must schedule the one that it is given, or a copy of that")
        build(schedule)
    except (ScheduleError, LoweringError, CompileError) as error:
        raise AutoschedError(f"option schedules: the one for {task.name} does not apply: {error}") from error
    return TuneResult(task, "search", schedule, is_pinned=True)
