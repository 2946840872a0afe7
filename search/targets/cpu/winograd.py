"""The rule that tries Winograd's algorithm, for 3×3 convolutions.

A thread takes a block of tiles and of filters. For each of the 16 points it transforms its tiles and multiplies
them in registers; then it puts the results together. Only those leave its caches.
"""

from math import prod

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import loads
from torch_autosched.lowering.ir.index import Var, ceil_div
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.winograd import sliding_windows
from torch_autosched.search.rules.steps import attach_epilogue, choose, extent, loops_below, loops_by_axis, parallelize
from torch_autosched.search.rules.traits import final_store
from torch_autosched.search.targets.cpu.register_tiles import BLOCK_ELEMENTS, register_tile, split_in_three

_FEWEST_CHANNELS = 32  # with fewer, the transforms cost more than they save
_FEWEST_PIXELS = 1024  # that pay for transforming the filters at each call
_FILTERS_PER_BLOCK = 128  # each block of them transforms the same tiles again


class TransformWindows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute, nest = sch.get(block).compute, sch.state
        found, shape = sliding_windows(compute), as_contraction(compute)
        if not found or not shape or len(shape.columns) != 1:
            return [sch]
        _, kernel, windows = found
        depth = [axis for axis in compute.reduce_axes if axis.extent > 1 and axis not in dict(windows).values()]
        if (
            len(depth) != 1
            or min(depth[0].extent, shape.columns[0].extent) < _FEWEST_CHANNELS
            or prod(axis.extent for axis in shape.batch) > 1
            or compute.store.offset.stride(shape.columns[0]) != 1
            or any(buffer.dtype is not DType.float32 for buffer in compute.reads)
        ):
            return [sch]
        is_frozen = all(load.buffer.name in nest.program.frozen for load in loads(kernel))
        if not is_frozen and prod(axis.extent for axis in shape.rows) < _FEWEST_PIXELS:
            return [sch]
        return [_build(sch.copy(), block, [axis for axis, _ in windows], shape.columns[0]), sch]


def _build(sch: Schedule, block: BlockRV, sides: list[Var], channel: Var) -> Schedule:
    cpu = cpu_of(sch.state.target)
    node = sch.get(block)
    # An epilogue that changes the layout would scatter each vector, so it gets a pass of its own.
    keeps_layout = final_store(sch.state, node).offset.stride(*node.bindings[channel].vars) == 1
    weights, tiles, products = sch.winograd(block)
    loop_of = loops_by_axis(sch, block)
    (rows, row), (columns, column) = (sch.split(loop_of.pop(axis), [None, 2]) for axis in sides)
    filters = loop_of.pop(channel)
    sch.reorder(*loop_of.values(), rows, columns, filters, row, column)
    every_tile = sch.fuse(*loop_of.values(), rows, columns)

    count = extent(sch, every_tile)
    widths, heights, width, height = register_tile(sch, products, channel.extent, count)
    filter_parts = ceil_div(channel.extent, _FILTERS_PER_BLOCK)
    tile_parts = ceil_div(16 * count * ceil_div(channel.extent, filter_parts), 2 * BLOCK_ELEMENTS)
    while (blocks := tile_parts * filter_parts) < 8 * cpu.threads and blocks % cpu.threads:
        tile_parts += 1
    lane_count, row_count = choose(sch, widths, width), choose(sch, heights, height)
    sch.pack_layout(weights, 1, lane_count)
    tile_block, *own_tiles = split_in_three(sch, every_tile, row_count, height, tile_parts)
    filter_block, *own_filters = split_in_three(sch, filters, lane_count, width, filter_parts)
    sch.reorder(tile_block, filter_block, *own_tiles, *own_filters)

    # The four results of a tile are unrolled around one vector, so that they share their loads.
    vectors, lanes = sch.split(sch.fuse(*own_filters), [None, cpu.lanes])
    sch.reorder(vectors, row, column, lanes)
    sch.vectorize(lanes)
    for epilogue in attach_epilogue(sch, block, vectors) if keeps_layout else []:
        for loop in loops_below(sch, epilogue, vectors)[:2]:
            sch.unroll(loop)
    for loop in (row, column):
        sch.unroll(loop)

    sch.compute_at(products, filter_block)
    point, t, o, k = loops_below(sch, products, filter_block)
    (row_tiles, unrolled), (lane_tiles, lanes) = sch.split(t, [None, row_count]), sch.split(o, [None, lane_count])
    sch.reorder(lane_tiles, row_tiles, k, unrolled, lanes)
    sch.compute_at(tiles, point)
    *_, along, last = loops_below(sch, tiles, point)
    sch.reorder(last, along)
    sch.vectorize(along)
    sch.vectorize(lanes)
    sch.unroll(unrolled)
    sch.annotate(k, "unroll_factor", choose(sch, [1, 2, 4], 2))
    sch.annotate(point, "prefetch", choose(sch, [0, 1], 1))
    parallelize(sch, [tile_block, filter_block])
    for loop in (tile_block, filter_block):
        sch.annotate(loop, "thread_schedule", "dynamic")
    return sch
