"""Tasks that an earlier release's file lacks only because a definition, a fusion or a graph pass has changed since."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property

from torch_autosched.exports import first_release
from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import Export
from torch_autosched.lowering.errors import CompileError, LoweringError, ScheduleError
from torch_autosched.lowering.ir.expr import Buffer, accessed, loads
from torch_autosched.lowering.ir.index import largest
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.unpacking import reads_packed
from torch_autosched.search.space.generator import RuleSpace
from torch_autosched.search.space.transfer import adapted
from torch_autosched.search.store.similarity import distance, likeness
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import replay, require_fit


class EarlierTasks:
    """A file holds tasks, not graphs. So a task is taken for the same model's if all its tensors are known there.

    One with an operator that the release left to PyTorch cannot be known there, and is taken on trust.
    """

    def __init__(self, export: Export) -> None:
        self._export = export

    @cached_property
    def _programs(self) -> list[tuple[Entry, Program]]:
        programs = []
        for entry in self._export.entries.values():
            with self._export.blaming(entry):
                programs += [(entry, entry.task().program)] if entry.is_from_an_earlier_release else []
        return programs

    def cover(self, task: Task) -> bool:
        programs = [program for entry, program in self._programs if entry.kind == task.target.kind]
        buffers = (b for program in programs for b in (*program.inputs, *(c.output for c in program.computes)))
        has_its_options = not task.program.frozen or any(program.frozen for program in programs)
        has_its_options &= task.program.precision != "tf32" or any(p.precision == "tf32" for p in programs)
        is_new = not task.origins <= first_release.OPERATORS and not _writes_an_input(task)
        is_known = set(map(_outline, buffers)) >= set(map(_outline, _telling(task)))
        return has_its_options and bool(programs) and (is_new or is_known)

    def nearest(self, task: Task) -> tuple[Entry, Schedule] | None:
        """The most similar entry whose decisions can be carried over, and the schedule that they give."""
        family, extents = likeness(task.program)
        alike = [
            (distance(extents, likeness(program)[1]), number, entry)
            for number, (entry, program) in enumerate(self._programs)
            if entry.kind == task.target.kind and entry.trace and likeness(program)[0] == family
        ]
        spaces = (
            [s.trace.simplified(remove_postproc=True) for s in RuleSpace().generate(task) if s.trace] if alike else []
        )
        for *_, entry in sorted(alike):
            with suppress(ScheduleError, LoweringError, CompileError):
                if entry.trace and (trace := adapted(entry.trace, spaces)):
                    require_fit(schedule := replay(task, trace))
                    return entry, schedule
        return None


def _writes_an_input(task: Task) -> bool:
    """What it computes on the way still tells one model from another."""
    return any(write.destination in task.program.inputs for write in task.program.writes)


def _telling(task: Task) -> list[Buffer]:
    """Its tensors, but for those that only a write uses. The first release left writes to PyTorch."""
    program = task.program
    if len(program.computes) == len(program.writes):
        return []
    if program.frozen and any(map(reads_packed, program.computes)):  # the first release widened such weights once
        return [buffer for buffer in (*program.inputs, *program.results) if buffer.name not in program.frozen]
    places = (access for write in program.writes for access in (accessed(write.place), *loads(write.place)))
    of_writes = {access.buffer for access in places}
    return [buffer for buffer in (*program.inputs, *program.results) if buffer not in of_writes]


def _outline(buffer: Buffer) -> Hashable:
    """What another layout leaves the same."""
    return buffer.dtype, *sorted((largest(n), isinstance(n, int)) for n in buffer.extents if n != 1)
