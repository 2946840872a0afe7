"""Refuse an annotation that changes nothing, so that nobody tunes a setting that is ignored.

Later steps can give an annotation its effect or take it away, so this is known only when the kernel is built. One
that was replayed is let through, as stored traces must keep working. So is any in a design space, where it may matter
under other decisions.
"""

from __future__ import annotations

from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop, kernel_of, walk
from torch_autosched.lowering.schedule.schedule import Schedule


def refuse_idle_annotations(schedule: Schedule) -> None:
    if schedule.is_design_space:
        return
    for step in (step for step in schedule.called if step.kind.name == "annotate"):
        handle, key, _ = step.inputs
        try:
            node = schedule.get(handle)
        except ScheduleError:  # a later step has removed the node, or the user the handle
            continue
        if key in node.annotations and _is_idle(schedule.mod, node, key):
            raise ScheduleError(
                f"annotate: {key} changes nothing on {node}, whatever its value; leave it out, or put it where it "
                f"applies\n\n{schedule.mod.format([node])}"
            )


def _is_idle(nest: Nest, node: Block | Loop, key: str) -> bool:
    spec = nest.target.backend.annotation_keys[key]
    loops = (other for other in walk(kernel_of(node)) if isinstance(other, Loop))
    if spec.needs_a_loop and not any(loop.kind == "serial" and loop.extent > 1 for loop in loops):
        return True
    trial, copies = nest.copy()
    annotations, as_given = copies[node].annotations, lower(nest)
    for value in spec.values:
        annotations[key] = value
        try:
            if lower(trial) != as_given:
                return False
        except LoweringError:  # that too is an effect
            return False
    return True
