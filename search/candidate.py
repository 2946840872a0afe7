"""A schedule on its way to being measured."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property

from torch_autosched.lowering.build import lower
from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.targets.registry import tuner_for


def trace_of(schedule: Schedule) -> Trace:
    if (trace := schedule.trace) is None:
        raise ScheduleError("only a traced schedule can be measured, since its trace is what gets stored")
    return trace


class Candidate:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.trace = trace_of(schedule)
        self.resources: Sequence[Resources] = ()  # of each kernel, once it has been built for a GPU

    @cached_property
    def features(self) -> list[float]:
        return tuner_for(self.schedule.task.target).features(self.schedule.mod)

    @cached_property
    def lowering(self) -> Lowered | LoweringError:
        """The generated source, or why there is none."""
        try:
            return lower(self.schedule.mod)
        except LoweringError as error:
            return error

    @cached_property
    def fingerprint(self) -> str:
        """Equal for candidates whose generated code is."""
        text = self.lowering.whole_source if isinstance(self.lowering, Lowered) else self.trace.as_python()
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def flaw(self) -> str | None:
        """Once it has been built, a reason not to spend time on running it."""
        lowered = self.lowering
        return tuner_for(lowered.target).flaw(lowered, self.resources) if isinstance(lowered, Lowered) else None
