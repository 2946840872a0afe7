"""The rule for sums of products that reuse both factors: matrix products, and whatever is shaped like one."""

from __future__ import annotations

from math import prod

from torch_autosched.lowering.backends.triton.reductions import MIN_DOT_DEPTH
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import MatmulLoops, extent, loops_by_axis, merge_trailing, put_in_order
from torch_autosched.search.rules.traits import as_contraction, by_stride, largest_load
from torch_autosched.search.targets.cpu.contraction import cpu_spaces
from torch_autosched.search.targets.gpu.contraction import triton_spaces

_SHORTEST_CPU_DEPTH = 128  # fewer steps do not pay for storing a register tile


class TileContraction:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute = sch.get(block).compute
        shape = as_contraction(compute)
        if shape is None:
            return [sch]
        loop_of = loops_by_axis(sch, block)
        groups = [by_stride(shape.rows, compute.store), by_stride(shape.columns, compute.store)]
        groups.append(by_stride(compute.reduce_axes, largest_load(compute)))
        batch = [loop_of[axis] for axis in shape.batch]
        rows, columns, depth = ([loop_of[axis] for axis in group] for group in groups)
        put_in_order(sch, block, batch + rows + columns + depth)

        # Three loops remain to be tiled. Axes that cannot join them act as batch, or as further reductions.
        (more_rows, m), (more_columns, n) = (merge_trailing(sch, block, g, only_store=True) for g in (rows, columns))
        outer_depth, k, inner_depth = _choose_depth(sch, block, depth)
        loops = MatmulLoops(block, batch + more_rows + more_columns, m, n, outer_depth, k, inner_depth)
        put_in_order(sch, block, [*loops.batch, m, n, *outer_depth, k, *inner_depth])
        return triton_spaces(sch, loops) if sch.state.target.is_triton else cpu_spaces(sch, loops)


def _choose_depth(sch: Schedule, block: BlockRV, loops: list[LoopRV]) -> tuple[list[LoopRV], LoopRV, list[LoopRV]]:
    """The reducing loop to tile, with those outside it and those inside it."""
    merged: list[LoopRV] = []
    while loops:
        loops, last = merge_trailing(sch, block, loops)
        merged.insert(0, last)
    if sch.state.target.is_triton:
        longest = max(merged, key=lambda loop: extent(sch, loop))
        if extent(sch, longest) < MIN_DOT_DEPTH and len(merged) > 1:
            return [], sch.fuse(*merged), []
        return [loop for loop in merged if loop is not longest], longest, []
    position = len(merged) - 1
    while position and prod(extent(sch, loop) for loop in merged[position:]) < _SHORTEST_CPU_DEPTH:
        position -= 1
    return merged[:position], merged[position], merged[position + 1 :]
