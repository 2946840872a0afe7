"""The rule for blocks that reduce nothing: tile them along their contiguous dimension."""

from __future__ import annotations

from functools import partial

from torch_autosched.lowering.ir.index import Var, next_power_of_two
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import (
    attach_epilogue,
    choose,
    extent,
    loops_by_axis,
    merge_trailing,
    nearest,
    parallelize,
    powers_of_two,
    put_in_order,
    threading_choices,
)
from torch_autosched.search.rules.traits import by_stride, is_costly, is_frozen

_TRITON_TILE = 1024
_CPU_TILE = 4096
_MINOR = 0.01  # of a task's operations: choices for so little would only dilute the search
_SQUARE = 32  # the side of a tile that is read along one dimension and written along the other


class TileElementwise:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute = sch.get(block).compute
        if compute.reducer or not compute.axes:
            return [sch]
        work = compute.points * (8 if is_costly(compute) else 1)
        choices, nest = threading_choices(sch, work), sch.state
        is_minor = is_frozen(nest, sch.get(block)) or (not nest.target.is_triton and work < _MINOR * nest.program.flops)
        return [_tile(sch.copy(), block, threaded, is_minor) for threaded in choices[: 1 if is_minor else None]]


def _crossing_axis(compute: Compute, inner: Var) -> Var | None:
    """The axis along which a load is contiguous, if that load is scattered along `inner`."""
    scattered = [load for load in compute.loads if load.offset.stride(inner) not in (0, 1)]
    return next((a for load in scattered for a in compute.axes if a.extent > 1 and load.offset.stride(a) == 1), None)


def _tile(sch: Schedule, block: BlockRV, threaded: bool, is_minor: bool) -> Schedule:
    compute, is_triton = sch.get(block).compute, sch.state.target.is_triton
    pick = nearest if is_minor else partial(choose, sch)
    loop_of = loops_by_axis(sch, block)
    axes = by_stride(compute.axes, compute.store)
    if crossing := _crossing_axis(compute, axes[-1]):
        axes.insert(0, axes.pop(axes.index(crossing)))
    loops = [loop_of[axis] for axis in axes]
    put_in_order(sch, block, loops)
    outer, columns = merge_trailing(sch, block, loops[bool(crossing) :])
    rows = None
    if crossing:
        put_in_order(sch, block, [*outer, rows := loops[0]])
    elif outer:
        outer, rows = merge_trailing(sch, block, outer)

    tile, length = _TRITON_TILE if is_triton else _CPU_TILE, extent(sch, columns)
    width = min(next_power_of_two(length), _SQUARE if crossing else tile)
    sizes = powers_of_two(min(width, 16 if crossing else 128), 4 * tile, length)
    if not is_triton:  # a loop needs no power of two, and a whole row needs no guard
        sizes = [min(size, length) for size in sizes]
    columns, lanes = sch.split(columns, [None, pick(sizes, width)])
    grid, inner = [*outer, columns], [lanes]
    if rows is not None:
        heights = powers_of_two(1, max(64, tile // width), extent(sch, rows))
        rows, row_tile = sch.split(rows, [None, pick(heights, _SQUARE if crossing else tile // width)])
        sch.reorder(rows, columns, row_tile)
        grid.insert(-1, rows)
        inner += [row_tile] if is_triton or crossing else []

    for loop in inner:
        sch.vectorize(loop)
    if threaded:
        parallelize(sch, grid)
    attach_epilogue(sch, block, columns)
    if is_triton:
        sch.annotate(block, "num_warps", pick([1, 2, 4, 8], 4))
    return sch
