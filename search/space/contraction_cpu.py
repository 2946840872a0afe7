"""A contraction on the CPU: blocks for the threads and caches, around a tile of accumulators in registers.

One spatial loop gives the tile its SIMD `lanes`, and the other its unrolled `rows`. The factor along the
lanes is read from a packed panel, and the other is broadcast straight from memory. Either loop can take
either part: with the lanes along M, a linear layer streams its weights untouched, and transposes only its
much smaller input and output.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.nest import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import by_stride, is_frozen, is_untouched, largest_load
from torch_autosched.search.space.steps import (
    THREADED_WORK,
    MatmulLoops,
    attach_epilogue,
    choose,
    extent,
    loops_below,
    merge_trailing,
    parallelize,
)

_BLOCK_ELEMENTS = 1 << 16  # of a block of the result, and of a packed panel: both stay in the L2 cache
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16384, 65536)


@dataclass(frozen=True)
class _Form:
    lanes: LoopRV
    rows: LoopRV
    rows_outer: bool  # a block's rows are the outer loop, and its whole lane factor is packed at once
    packing: Literal["panel", "once", "none"]  # of the factor along the lanes; once is for frozen weights
    epilogue_per_tile: bool  # needs the whole of K in one pass


def cpu_spaces(sch: Schedule, loops: MatmulLoops) -> list[Schedule]:
    forms = []
    for lanes, rows in sorted([(loops.n, loops.m), (loops.m, loops.n)], key=lambda pair: _cost(sch, loops, *pair)):
        # The factor that is larger goes in the outer loop, so that it is read from memory once.
        form = _Form(lanes, rows, extent(sch, rows) > extent(sch, lanes), "panel", epilogue_per_tile=False)
        if _can_pack_once(sch, loops.block, lanes):
            form = replace(form, packing="once", rows_outer=False)
        forms += [form, replace(form, rows_outer=not form.rows_outer)]
        if _stores_along(sch, loops.block, lanes) and not loops.outer_depth:
            forms.append(replace(form, epilogue_per_tile=True))
        if not any(_is_scattered(sch, loops.block, lanes)):
            forms.append(replace(form, packing="none"))
    return [_build(sch.copy(), loops, form) for form in forms]


def _steps(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[int | None]:
    node, var = sch.get(block), sch.get(loop).var
    return [load.substitute(node.bindings).offset.stride(var) for load in node.compute.loads]


def _is_scattered(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[bool]:
    return [step not in (0, 1) for step in _steps(sch, block, loop)]


def _along(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[int]:
    """The positions of the block's loads that move with the loop."""
    node, var = sch.get(block), sch.get(loop).var
    return [n for n, load in enumerate(node.compute.loads) if var in load.substitute(node.bindings).vars]


def _can_pack_once(sch: Schedule, block: BlockRV, lanes: LoopRV) -> bool:
    node, var = sch.get(block), sch.get(lanes).var
    reads = [node.compute.loads[position].buffer for position in _along(sch, block, lanes)]
    is_one_axis = any(index.as_var is var for index in node.bindings.values())
    return is_one_axis and all(buffer.name in sch.state.program.frozen for buffer in reads)


def _stores_along(sch: Schedule, block: BlockRV, loop: LoopRV) -> bool:
    return sch.get(block).store.offset.stride(sch.get(loop).var) == 1


def _cost(sch: Schedule, loops: MatmulLoops, lanes: LoopRV, rows: LoopRV) -> float:
    """Multiply-adds, idle lanes included, plus the elements to transpose, each worth some of those."""
    length, height = extent(sch, lanes), extent(sch, rows)
    depth, width = prod(extent(sch, loop) for loop in (loops.k, *loops.inner_depth)), sch.state.target.cpu.lanes
    # An element that is fetched on its own costs several that are transposed in registers.
    transposed = length * depth * max({0: 0, 1: 0, None: 8}.get(step, 1) for step in _steps(sch, loops.block, lanes))
    transposed *= not _can_pack_once(sch, loops.block, lanes)
    transposed += length * height * (not _stores_along(sch, loops.block, lanes))
    return ceil_div(length, width) * width * height * depth + 16 * transposed


def _register_tile(sch: Schedule, block: BlockRV, length: int, height: int) -> tuple[list[int], list[int], int, int]:
    """The candidate lane and row counts, and the pair that wastes the least on ragged edges and on loads."""
    cpu = sch.state.target.cpu
    lanes = cpu.vector_bytes // sch.get(block).compute.body.dtype.bytes
    widths = [lanes * count for count in range(1, 5) if count == 1 or lanes * (count - 1) < length]
    heights = [rows for rows in (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16) if rows <= min(height, cpu.vector_registers - 2)]

    def cycles(pair: tuple[int, int]) -> float:
        vectors, rows = pair[0] // lanes, pair[1]
        per_step = max(vectors * rows, 8) + (vectors + rows) / 4
        return ceil_div(length, pair[0]) * ceil_div(height, rows) * per_step

    fitting = [(w, h) for w in widths for h in heights if w // lanes * (h + 1) < cpu.vector_registers - 1]
    return widths, heights, *min(fitting, key=cycles)


def _split_in_three(sch: Schedule, loop: LoopRV, tile: object, guess: int, parts: int) -> tuple[LoopRV, LoopRV, LoopRV]:
    """Into equal blocks, the register tiles of a block, and one register tile."""
    most = ceil_div(extent(sch, loop), guess)
    outer, inner = sch.split(loop, [None, tile])
    counts = sorted({parts, *(count for count in _PARTS if count <= most and parts <= 16 * count <= 256 * parts)})
    return *sch.split(outer, [choose(sch, counts, parts), None]), inner


def _build(sch: Schedule, loops: MatmulLoops, form: _Form) -> Schedule:
    block, cpu = loops.block, sch.state.target.cpu
    compute = sch.get(block).compute
    length, height, depth = (extent(sch, loop) for loop in (form.lanes, form.rows, loops.k))
    scattered, direct = _is_scattered(sch, block, form.lanes), _stores_along(sch, block, form.lanes)
    along_lanes = _along(sch, block, form.lanes)
    widths, heights, width, rows = _register_tile(sch, block, length, height)

    taps = prod(extent(sch, loop) for loop in loops.inner_depth)
    depth_block = depth if form.epilogue_per_tile else ceil_div(depth, ceil_div(depth * taps, 576))
    panel_length = _BLOCK_ELEMENTS // (depth_block * taps) if form.rows_outer else 512
    lane_parts = ceil_div(length, max(width, panel_length))
    row_parts = ceil_div(height * ceil_div(length, lane_parts), _BLOCK_ELEMENTS)
    is_threaded = compute.points >= 4 * THREADED_WORK
    batch = prod(extent(sch, loop) for loop in loops.batch)
    while is_threaded and (blocks := batch * lane_parts * row_parts) < 8 * cpu.threads and blocks % cpu.threads:
        if lane_parts < ceil_div(length, width):  # every block of rows packs the same lanes again
            lane_parts += 1
        else:
            row_parts += 1

    lane_count = choose(sch, widths, width)
    for position in along_lanes if form.packing == "once" else ():
        _pack_once(sch, loops, position, form.lanes, lane_count)
    lane_block, lane_tiles, lanes = _split_in_three(sch, form.lanes, lane_count, width, lane_parts)
    row_block, row_tiles, unrolled = _split_in_three(sch, form.rows, choose(sch, heights, rows), rows, row_parts)
    grid, tiles = [*loops.batch, lane_block, row_block], [lane_tiles, row_tiles][:: -1 if form.rows_outer else 1]
    if form.epilogue_per_tile:
        k, pack_at, epilogue_at = loops.k, row_block if form.rows_outer else lane_tiles, tiles[-1]
        sch.reorder(*grid, *tiles, *loops.outer_depth, k, *loops.inner_depth, unrolled, lanes)
    else:
        sizes = [n for size in (64, 128, 192, 256, 384, 512, 768, 1024, 2048) if 0 < (n := size // taps) < depth]
        k_block, k = sch.split(
            loops.k, [None, choose(sch, sorted({*sizes, depth_block, min(depth, 4096)}), depth_block)]
        )
        pack_at, epilogue_at = k_block if form.rows_outer else lane_tiles, row_block
        sch.reorder(*grid, *loops.outer_depth, k_block, *tiles, k, *loops.inner_depth, unrolled, lanes)

    if compute.output in sch.state.program.outputs and (not direct or compute.output.dtype.is_half):
        sch.cache_write(block, 0, "local")
    for epilogue in attach_epilogue(sch, block, epilogue_at):
        _vectorize_epilogue(sch, loops_below(sch, epilogue, epilogue_at), form, direct)
    for position in along_lanes if form.packing == "panel" else ():
        panel = _panel(sch, block, position, pack_at)
        *outer, along = loops_below(sch, panel, pack_at)
        sch.vectorize(along)
        if scattered[position] and outer:
            sch.vectorize(merge_trailing(sch, panel, outer[-1 - len(loops.inner_depth) :])[1])

    sch.vectorize(lanes)
    sch.unroll(unrolled)
    sch.annotate([k, *loops.inner_depth][-1], "unroll_factor", choose(sch, [1, 2, 4], 4 if taps > 1 else 2))
    sch.annotate(tiles[0], "prefetch", choose(sch, [0, 1], 1))
    if is_threaded:
        parallelize(sch, grid)
        for loop in (lane_block, row_block):
            sch.annotate(loop, "thread_schedule", "dynamic")
    return sch


def _pack_once(sch: Schedule, loops: MatmulLoops, position: int, lanes: LoopRV, width: object) -> None:
    """Copy a frozen factor into strips as wide as the register tile, in the order in which they are read."""
    node = sch.get(loops.block)
    axes = [axis for axis in node.compute.all_axes if axis in node.compute.loads[position].vars]
    around = [sch.get(loop).var for loop in sch.get_loops(loops.block)]
    as_fused = by_stride(axes, largest_load(node.compute))

    def place(dim: int) -> tuple[int, int]:
        return max((around.index(var) for var in node.bindings[axes[dim]].vars), default=-1), as_fused.index(axes[dim])

    copy = sch.cache_read(loops.block, position, "global", sorted(range(len(axes)), key=place))
    sch.pack_layout(copy, [node.bindings[axis].as_var for axis in axes].index(sch.get(lanes).var), width)


def _prologue(sch: Schedule, block: BlockRV, position: int) -> Block | None:
    """The elementwise block behind a load, unless the load's windows overlap, which would repeat its work."""
    node, nest = sch.get(block), sch.state
    load = node.compute.loads[position]
    for producer in nest.producers(node):
        is_private = nest.consumers(producer) == [node] and producer.output not in nest.program.outputs
        is_plain = is_untouched(producer) and not producer.compute.reducer and not is_frozen(nest, producer)
        reads = prod(axis.extent for axis in node.compute.all_axes if axis in load.vars)
        if producer.output == load.buffer and is_private and is_plain and reads <= producer.compute.points:
            return producer
    return None


def _panel(sch: Schedule, block: BlockRV, position: int, loop: LoopRV) -> BlockRV:
    """A local copy of one factor under `loop`, which computes the factor's prologue on the way."""
    prologue = _prologue(sch, block, position)
    panel = sch.cache_read(block, position, "local")
    if prologue:
        sch.compute_inline(sch.get_block(prologue.name))
    sch.compute_at(panel, loop)
    return panel


def _vectorize_epilogue(sch: Schedule, loops: list[LoopRV], form: _Form, direct: bool) -> None:
    """Sweep the block in the order of the output, transposing if that crosses the accumulators' lanes."""
    if form.epilogue_per_tile:
        sch.vectorize(loops[1])
        return
    lane_tiles, row_tiles = loops[:2][:: -1 if form.rows_outer else 1]
    lanes, rows = [lane_tiles, loops[3]], [row_tiles, loops[2]]
    outer, inner = (rows, lanes) if direct else (lanes, rows)
    sch.reorder(*outer, *inner)
    outer_loop = sch.fuse(*outer)
    sch.vectorize(sch.fuse(*inner))
    if not direct:
        sch.vectorize(outer_loop)
