"""Sums that are taken in parts, together with the other statistics of the same terms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.deviations import centre_of_deviations
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.rows import Member, rows_outermost, runs_along_memory
from torch_autosched.search.rules.steps import extent, loops_below, merge_trailing
from torch_autosched.search.rules.traits import ancestors, is_untouched


def sums_down_columns(compute: Compute) -> bool:
    """Whether it has one result for each column of a matrix whose rows lie along memory."""
    has_one_axis = sum(axis.extent > 1 for axis in compute.axes) == 1
    return compute.reducer == "add" and has_one_axis and not (as_contraction(compute) or runs_along_memory(compute))


def rows_as_one_loop(sch: Schedule, block: BlockRV) -> tuple[list[LoopRV], LoopRV]:
    """Of such a sum, the loops over its results, and one over that matrix's rows."""
    spatial, reducing = rows_outermost(sch, block)
    outer, rows = merge_trailing(sch, block, reducing)
    if any(extent(sch, loop) > 1 for loop in outer):
        raise ScheduleError("its rows are not evenly spaced")
    return spatial, sch.fuse(*outer, rows) if outer else rows


def attach_sums_beside(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[Member]:
    """Move under `loop` the other sums along the same rows; or beside a minimum, the maximum."""
    attached = []
    for other in sums_beside(sch.state, sch.get(block)):
        with suppress(ScheduleError):
            sch.compute_with(handle := sch.get_block(other.name), loop)
            own = [inner for inner in loops_below(sch, handle, loop) if sch.get(inner).kind == "serial"]
            attached.append(Member(handle, own))
    return attached


def deviations(nest: Nest, total: Compute) -> Block | None:
    """The sum of the squared deviations of the same terms."""
    return next((b for b in nest.blocks if is_untouched(b) and centre_of_deviations(b.compute, total)), None)


def add_deviations(sch: Schedule, partial: BlockRV, total: Compute, program: LoopRV) -> None:
    if squares := deviations(sch.state, total):
        *counts, mean, squared = sch.factor_deviations(sch.get_block(squares.name), partial)
        for count in counts:
            sch.compute_with(count, program)
        sch.reverse_compute_at(mean, program)
        sch.compute_with(squared, program)


def sums_beside(nest: Nest, block: Block) -> list[Block]:
    """Later sums, or extrema if it is one, of the same sizes and terms, that need nothing from after `block`."""
    earlier, ours = set(nest.blocks[: nest.blocks.index(block)]), block.compute

    def is_alike(theirs: Compute) -> bool:
        is_of_its_kind = theirs.reducer in (("add",) if ours.reducer == "add" else ("min", "max"))
        sizes = [([axis.extent for axis in c.reduce_axes], c.output.shape) for c in (ours, theirs)]
        return is_of_its_kind and sizes[0] == sizes[1] and not set(ours.reads).isdisjoint(theirs.reads)

    later = (other for other in nest.blocks if other is not block and other not in earlier and is_untouched(other))
    return [b for b in later if is_alike(b.compute) and not as_contraction(b.compute) and ancestors(nest, b) <= earlier]


def large_readers(sch: Schedule, name: str, points: int) -> Iterator[BlockRV]:
    """Elementwise blocks over all of that sum's terms. They would follow its combining step into its few programs."""
    nest = sch.state
    source = next(block for block in nest.blocks if block.name == name)
    for other in nest.blocks:
        is_large = not other.compute.reducer and other.compute.points >= points
        if is_large and is_untouched(other) and source in ancestors(nest, other):
            yield sch.get_block(other.name)
