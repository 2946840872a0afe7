"""The rule for small sliding windows that mix no channels: depthwise convolution, and pooling.

A register tile is a few neighbouring windows, with its lanes along the result's contiguous dimension. The last
dimension of the window is unrolled too, so that the neighbours share their loads.
"""

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import attach_epilogue, choose, loops_by_axis, parallelize, put_in_order
from torch_autosched.search.rules.traits import by_stride, is_padding, is_untouched, largest_load, slides
from torch_autosched.search.targets.cpu.threads import threading_choices

_LONGEST_UNROLLED = 7


class TileWindows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, nest = sch.get(block), sch.state
        compute = node.compute
        if not slides(compute) or sum(axis.extent > 1 for axis in compute.axes) < 2:
            return [sch]
        starts = [sch]
        if padding := _padding(nest, node):
            starts.insert(0, inlined := sch.copy())
            inlined.compute_inline(inlined.get_block(padding.name))
        return [_tile(start, block) for start in starts]


def _padding(nest: Nest, block: Block) -> Block | None:
    own = (p for p in nest.producers(block) if nest.consumers(p) == [block] and p.output not in nest.program.outputs)
    return next((producer for producer in own if is_untouched(producer) and is_padding(producer.compute)), None)


def _tile(sch: Schedule, block: BlockRV) -> Schedule:
    compute, cpu, loop_of = sch.get(block).compute, cpu_of(sch.state.target), loops_by_axis(sch, block)
    source = largest_load(compute)
    *outer, across, along = by_stride(compute.axes, compute.store)
    taps = by_stride(compute.reduce_axes, source)
    put_in_order(sch, block, [loop_of[axis] for axis in (*outer, across, along, *taps)])

    for load in compute.loads:  # the filters, which are stored with their taps innermost
        if across not in load.vars and load.offset.stride(along) not in (0, 1):
            used = [axis for axis in compute.all_axes if axis in load.vars]
            order = sorted(range(len(used)), key=lambda dim: used[dim] is along)
            sch.cache_read(block, sch.get(block).compute.loads.index(load), "global", order)

    lanes = cpu.vector_bytes // max(4, compute.body.dtype.bytes)
    widths = [lanes * count for count in (1, 2, 3, 4) if count == 1 or along.extent % (lanes * count) == 0]
    heights = [height for height in (1, 2, 4, 7, 8, 14) if height <= min(across.extent, cpu.vector_registers // 2)]
    height = min(heights, key=lambda height: ceil_div(across.extent, height) * (height + 2) * (1 + (height > 8)))
    row_tiles, rows = sch.split(loop_of[across], [None, choose(sch, heights, height)])
    lane_tiles, lane = sch.split(loop_of[along], [None, choose(sch, widths, lanes)])
    sch.reorder(row_tiles, lane_tiles, *(loop_of[tap] for tap in taps), rows, lane)
    sch.vectorize(lane)
    attach_epilogue(sch, block, lane_tiles)
    sch.unroll(rows)
    if taps[-1].extent <= _LONGEST_UNROLLED:
        sch.unroll(loop_of[taps[-1]])
    if threading_choices(compute.points)[0]:
        parallelize(sch, [*(loop_of[axis] for axis in outer), row_tiles])
    return sch
