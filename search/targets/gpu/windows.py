"""Small sliding windows that mix no channels, as in pooling: tiles of results, with a load for each tap."""

from math import prod

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.rows import row_length
from torch_autosched.search.rules.steps import attach_epilogue, choose, loops_by_axis, powers_of_two, put_in_order
from torch_autosched.search.rules.traits import by_stride, slides
from torch_autosched.search.targets.gpu.steps import finish_kernel

_MOST_TAPS = 49
_TILE = 1024  # results


class UnrollWindows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute = sch.get(block).compute
        if not (compute.reducer and compute.axes) or not slides(compute) or row_length(compute) > _MOST_TAPS:
            return [sch]
        loop_of = loops_by_axis(sch, block)
        results = [loop_of[axis] for axis in by_stride(compute.axes, compute.store)]
        taps = [loop_of[axis] for axis in compute.reduce_axes]
        put_in_order(sch, block, results)
        # One flat run of results wastes no lane, and its divisions are done once for all the taps.
        size = choose(sch, powers_of_two(128, 4 * _TILE, prod(compute.output.shape)), _TILE)
        program, lanes = sch.split(sch.fuse(*results), [None, size])
        sch.reorder(*taps, lanes)
        for loop in taps:
            sch.unroll(loop)
        sch.vectorize(lanes)
        sch.parallel(program)
        attach_epilogue(sch, block, program)
        sch.annotate(block, "num_warps", choose(sch, [1, 2, 4, 8], 4))
        finish_kernel(sch, block)
        return [sch]
