"""The rule for sums of products that reuse both factors: matrix products, and whatever is shaped like one."""

from __future__ import annotations

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import as_contraction, by_stride, largest_load
from torch_autosched.search.space.contraction_cpu import cpu_spaces
from torch_autosched.search.space.contraction_triton import triton_space
from torch_autosched.search.space.steps import MatmulLoops, loops_by_axis, merge_trailing, put_in_order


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

        # Three loops remain to be tiled. Axes that cannot join them act as batch, or as outer reductions.
        (more_rows, m), (more_columns, n), (more_depth, k) = (
            merge_trailing(sch, block, group) for group in (rows, columns, depth)
        )
        loops = MatmulLoops(block, batch + more_rows + more_columns, m, n, more_depth, k)
        put_in_order(sch, block, [*loops.batch, m, n, *more_depth, k])
        return [triton_space(sch, loops)] if sch.state.target.is_triton else cpu_spaces(sch, loops)
