"""Reductions whose terms are not reused: sums, softmax, norms, matrix-vector products. A row is one result's terms."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from math import inf, prod
from typing import NamedTuple

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction, is_product
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import ZERO, Var, next_power_of_two
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import (
    attach_consumers,
    extent,
    loops_below,
    loops_by_axis,
    merge_trailing,
    put_in_order,
)
from torch_autosched.search.rules.traits import by_stride, is_untouched, largest_load

LONG_ROW = 1 << 15  # a shorter one is not worth a second kernel
SMALLEST_PART = 2048


class Member(NamedTuple):
    """A block under the loop over rows, with its own loops along the row."""

    block: BlockRV
    loops: list[LoopRV]

    def along_the_row(self, sch: Schedule) -> list[LoopRV]:
        """Its reducing loops, or all if it has none. Empty if there is nothing to vectorize."""
        loops = [loop for loop in self.loops if sch.get(loop).var in sch.get(self.block).reduce_vars] or self.loops
        return loops if any(extent(sch, loop) > 1 for loop in loops) else []


def row_count(compute: Compute) -> int:
    return compute.points // row_length(compute)


def runs_along_memory(compute: Compute) -> bool:
    """Whether the elements of a row are closer together than the rows are."""
    source = largest_load(compute)
    if is_product(compute) and any(source.offset.stride(axis) is None for axis in compute.all_axes):
        moving = [axis for axis in compute.all_axes if axis.extent > 1 and axis in source.offset.vars]
        return min(moving, key=partial(_mean_step, source)) in compute.reduce_axes
    return by_stride(compute.all_axes, source)[-1:] != by_stride(compute.axes, source)[-1:]


def _mean_step(load: Load, axis: Var) -> float:
    """Over its first few values. That of 4-bit weights is half a byte."""
    steps, start = min(axis.extent - 1, 15), dict.fromkeys(load.offset.vars, ZERO)
    first, last = (load.offset.substitute(start | {axis: ZERO + at}).constant for at in (0, steps))
    return abs(last - first) / steps


def with_rows_split(
    sch: Schedule, block: BlockRV, enough_rows: int, shortest: int, smallest_part: int
) -> list[Schedule]:
    """Unless there are enough rows to fill the machine: reduce parts of each in parallel, then combine them."""
    compute = sch.get(block).compute
    length = row_length(compute)
    if length < shortest or row_count(compute) >= enough_rows or as_contraction(compute):
        return [sch]
    split = sch.copy()
    loop_of = loops_by_axis(split, block)
    loops = [loop_of[axis] for axis in by_stride(compute.reduce_axes, largest_load(compute))]
    put_in_order(split, block, loops)
    outer, inner = merge_trailing(split, block, loops)
    parts = next((loop for loop in outer if extent(split, loop) > 1), None)
    if parts is None:
        size = next_power_of_two(max(smallest_part, compute.points // (4 * enough_rows)))
        parts, _ = split.split(inner, [None, size])
    split.rfactor(parts, 0)
    return [split, sch]


def rows_outermost(sch: Schedule, block: BlockRV) -> tuple[list[LoopRV], list[LoopRV]]:
    """Order the loops over rows, and inside them those along a row, as they lie in memory. Returns the two lists."""
    compute = sch.get(block).compute
    loop_of, source = loops_by_axis(sch, block), largest_load(compute)
    spatial = [loop_of[axis] for axis in by_stride(compute.axes, source)]
    reducing = [loop_of[axis] for axis in by_stride(compute.reduce_axes, source)]
    if spatial + reducing:
        put_in_order(sch, block, spatial + reducing)
    return spatial, reducing


def attach_row_by_row(sch: Schedule, home: LoopRV, largest_producer: float = inf) -> list[Member]:
    """Move under the loop over rows all that comes before or after the reduction, one row at a time."""
    placed = attach_consumers(sch, home, lambda other: not as_contraction(other.compute))
    placed += _attach_producers(sch, home, largest_producer)
    return [
        Member(block, [loop for loop in loops_below(sch, block, home) if sch.get(loop).kind == "serial"])
        for block in placed
    ]


def row_length(compute: Compute) -> int:
    return prod(axis.extent for axis in compute.reduce_axes)


def inline_row_sized_blocks(sch: Schedule, reduction: Compute) -> None:
    for other in reversed(sch.state.blocks):
        if is_untouched(other) and other.compute.points == reduction.points:
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(other.name))


def _attach_producers(sch: Schedule, loop: LoopRV, most_points: float) -> list[BlockRV]:
    attached = []
    for other in reversed(sch.state.blocks):
        if is_untouched(other) and not other.compute.reducer and other.compute.points <= most_points:
            handle = sch.get_block(other.name)
            with suppress(ScheduleError):
                sch.compute_at(handle, loop)
                attached.append(handle)
    return attached
