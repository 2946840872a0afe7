"""Blocks that reduce nothing, cut into tiles along their contiguous dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_autosched.lowering.ir.index import Var, next_power_of_two
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import extent, loops_by_axis, merge_trailing, powers_of_two, put_in_order
from torch_autosched.search.rules.traits import by_stride

_SQUARE = 32  # the side of a tile that is read along one dimension and written along the other

Pick = Callable[[Sequence[int], int], Any]  # from the candidates and a guess, as `choose` and `nearest` do


class Tiles(NamedTuple):
    """`grid` are the loops over tiles. Inside a tile, `rows` runs outside `lanes`."""

    grid: list[LoopRV]
    rows: LoopRV | None
    lanes: LoopRV
    transposes: bool  # a load is contiguous along `rows`


def cut_into_tiles(sch: Schedule, block: BlockRV, elements: int, pick: Pick, pads_rows: bool) -> Tiles:
    """Of about so many elements. If it `pads_rows`, a tile's width is a power of two even where a row is shorter."""
    compute, loop_of = sch.get(block).compute, loops_by_axis(sch, block)
    axes = by_stride(compute.axes, compute.store)
    if crossing := _crossing_axis(compute, axes[-1]):
        axes.insert(0, axes.pop(axes.index(crossing)))
    loops = [loop_of[axis] for axis in axes]
    put_in_order(sch, block, loops)
    outer, columns = merge_trailing(sch, block, loops[1:] if crossing else loops)
    rows = None
    if crossing:
        rows = loops[0]
        put_in_order(sch, block, [*outer, rows])
    elif outer:
        outer, rows = merge_trailing(sch, block, outer)

    length = extent(sch, columns)
    width = min(next_power_of_two(length), _SQUARE if crossing else elements)
    widths = powers_of_two(min(width, 16 if crossing else 128), 4 * elements, length)
    if not pads_rows:
        widths = [min(candidate, length) for candidate in widths]
    columns, lanes = sch.split(columns, [None, pick(widths, width)])
    if rows is None:
        return Tiles([*outer, columns], None, lanes, transposes=False)
    heights = powers_of_two(1, max(64, elements // width), extent(sch, rows))
    rows, tile_rows = sch.split(rows, [None, pick(heights, _SQUARE if crossing else elements // width)])
    sch.reorder(rows, columns, tile_rows)
    return Tiles([*outer, rows, columns], tile_rows, lanes, transposes=bool(crossing))


def _crossing_axis(compute: Compute, inner: Var) -> Var | None:
    """The axis along which a load is contiguous, if that load is scattered along `inner`."""
    scattered = [load for load in compute.loads if load.offset.stride(inner) not in (0, 1)]
    return next((a for load in scattered for a in compute.axes if a.extent > 1 and load.offset.stride(a) == 1), None)
