"""A contraction on the CPU: blocks for the threads and caches, around a tile of accumulators in registers.

One spatial loop gives the tile its SIMD `lanes`, and the other its unrolled `rows`. The factor along the
lanes is read from a packed panel, and the other is broadcast straight from memory. Either loop can take
either part: with the lanes along M, a linear layer streams its weights untouched, and transposes only its
much smaller input and output.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, NamedTuple

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import Depth, MatmulLoops, matmul_loops
from torch_autosched.search.rules.steps import (
    SharedChoices,
    attach_epilogue,
    choose,
    extent,
    loops_below,
    merge_trailing,
    parallelize,
)
from torch_autosched.search.rules.traits import by_stride, final_store, is_frozen, is_untouched, largest_load
from torch_autosched.search.rules.unpacking import unpacks
from torch_autosched.search.targets.cpu.register_tiles import (
    BLOCK_ELEMENTS,
    register_tile,
    split_in_three,
)
from torch_autosched.search.targets.cpu.threads import THREADED_WORK
from torch_autosched.search.targets.cpu.twins import with_twin
from torch_autosched.search.targets.cpu.unpacking import (
    WHOLE_GROUPS,
    packed_factor,
    unpack_along_terms,
    unpacking_copy,
    with_few_rows,
)
from torch_autosched.search.targets.cpu.words import dot_for, needs_another_sign

_SHORTEST_DEPTH = 128  # fewer steps do not pay for storing a register tile
_USUAL_DEPTH = (
    576  # steps for each pass over a register tile: its strips of both factors then stay in the L1 and L2 caches
)
_LONGEST_DEPTH = 4096  # past this no strip stays in any cache
_DEPTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 2048)
_USUAL_PANEL_LENGTH = 512  # along the lanes, where only one strip of it is packed at a time
_FEWEST_KEPT_ROWS = 128  # with fewer, it costs more that every thread reads all the weights
_TRANSPOSING_COST = 16  # of one element, in multiply-adds
_GATHERING_COST = 8  # of an element that is fetched on its own, in transposed ones
# Where both factors are packed: the steps of a pass, and the most lanes and rows of a block.
_DOUBLY_PACKED_DEPTH, _DOUBLY_PACKED_LENGTH, _DOUBLY_PACKED_ROWS = 160, 768, 256
_LEAST_REUSE = 128  # of each element, that pays for packing it
# Steps of so many elements keep meeting in a few sets of the cache: for a factor that is broadcast, and for vectors.
_FAR_APART, _DISTANT = 128, 512


@dataclass(frozen=True)
class _Form:
    lanes: LoopRV
    rows: LoopRV
    rows_outer: bool  # a block's rows are the outer loop, and its whole lane factor is packed at once
    packing: Literal["panel", "once", "none"]  # of the factor along the lanes; once is for frozen weights
    epilogue_per_tile: bool  # needs the whole of K in one pass
    packs_rows: bool = False  # the factor that is broadcast is read from a panel too
    # Each thread has one stretch of the rows, as in the kernels around it, and so finds them in its own cache.
    keeps_its_rows: bool = False


class _Tiling(NamedTuple):
    """The loops of a tiled product that remain to be given their kinds and settings."""

    block: BlockRV
    tiles: LoopRV  # the outer one over a block's register tiles
    pack_at: LoopRV
    depth: LoopRV  # the innermost that reduces
    rows: LoopRV
    lanes: LoopRV


class TileContraction:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if not as_contraction(sch.get(block).compute):
            return [sch]
        blocks = list(filter(None, with_twin(sch, block)))
        if packed_factor(sch, block) and (streamed := with_few_rows(sch, blocks)):
            return streamed
        if needs_another_sign(sch, block):
            sch.flip_sign(block, 0)
            blocks = [block]  # a twin would read a flipped copy of its own
        products = [loops for product in blocks if (loops := matmul_loops(sch, product, _choose_depth))]
        return [_build(sch.copy(), products, form) for form in _forms(sch, products[0], len(products) > 1)]


def _choose_depth(sch: Schedule, loops: list[LoopRV]) -> Depth:
    """The innermost that has enough steps, together with those inside it."""
    position = len(loops) - 1
    while position and prod(extent(sch, loop) for loop in loops[position:]) < _SHORTEST_DEPTH:
        position -= 1
    return Depth(loops[:position], loops[position], loops[position + 1 :])


def _forms(sch: Schedule, loops: MatmulLoops, has_twin: bool) -> list[_Form]:
    forms, depth = list[_Form](), prod(extent(sch, loop) for loop in (loops.k, *loops.inner_depth))
    for lanes, rows in _orientations(sch, loops):
        # The factor that is larger goes in the outer loop, so that it is read from memory once.
        form = _Form(lanes, rows, extent(sch, rows) > extent(sch, lanes), "panel", epilogue_per_tile=False)
        if packed := packed_factor(sch, loops.block):  # each strip of it is unpacked once, in the outer loop
            forms.append(replace(form, rows_outer=packed.position in _along(sch, loops.block, rows)))
            continue
        if _can_pack_once(sch, loops.block, lanes):
            form = replace(form, packing="once", rows_outer=False)
        if form.packing == "panel" and not has_twin and _crosses_memory(sch, loops, lanes, rows, _FAR_APART):
            forms += [replace(form, rows_outer=is_outer, packs_rows=True) for is_outer in (True, False)]
            continue
        forms += [form, replace(form, rows_outer=not form.rows_outer)]
        if _stores_along(sch, loops.block, lanes) and not loops.outer_depth:
            forms.append(per_tile := replace(form, epilogue_per_tile=True))
            if form.packing == "once" and extent(sch, rows) >= _FEWEST_KEPT_ROWS:
                narrow = extent(sch, lanes) * depth <= BLOCK_ELEMENTS // 4
                forms.insert(0 if narrow else len(forms), replace(per_tile, rows_outer=narrow, keeps_its_rows=True))
        if not any(_is_scattered(sch, loops.block, lanes)) and not _crosses_memory(sch, loops, rows, lanes, _DISTANT):
            forms.append(replace(form, packing="none"))
    return forms


def _orientations(sch: Schedule, loops: MatmulLoops) -> list[tuple[LoopRV, LoopRV]]:
    """Each choice of lanes and rows, the cheaper first. No panel is gathered where the other factor is just copied."""
    cheaper, other = sorted([(loops.n, loops.m), (loops.m, loops.n)], key=lambda pair: _cost(sch, loops, *pair))
    is_copied = not any(_is_scattered(sch, loops.block, cheaper[0]))
    is_gathered = None in _steps(sch, loops.block, other[0])
    return [cheaper] if is_copied and is_gathered else [cheaper, other]


def _crosses_memory(sch: Schedule, loops: MatmulLoops, reusing: LoopRV, own: LoopRV, distance: int) -> bool:
    """Whether each step along K takes the factor that lies along `own` so far, and it is reused enough to be packed."""
    along_own, along_depth = (_steps(sch, loops.block, loop) for loop in (own, [loops.k, *loops.inner_depth][-1]))
    are_far = [along_own[n] == 1 and (along_depth[n] or 0) >= distance for n in _along(sch, loops.block, own)]
    return all(are_far) and extent(sch, reusing) >= _LEAST_REUSE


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
    return final_store(sch.state, sch.get(block)).offset.stride(sch.get(loop).var) == 1


def _cost(sch: Schedule, loops: MatmulLoops, lanes: LoopRV, rows: LoopRV) -> float:
    """Multiply-adds, idle lanes included, plus the elements to transpose, each worth some of those."""
    length, height = extent(sch, lanes), extent(sch, rows)
    depth, width = prod(extent(sch, loop) for loop in (loops.k, *loops.inner_depth)), cpu_of(sch.state.target).lanes
    transposed = 0
    if not _can_pack_once(sch, loops.block, lanes):
        transposed += length * depth * max(map(_packing_cost, _steps(sch, loops.block, lanes)))
    if not _stores_along(sch, loops.block, lanes):
        transposed += length * height
    return ceil_div(length, width) * width * height * depth + _TRANSPOSING_COST * transposed


def _packing_cost(step: int | None) -> int:
    """Of one element of a factor that takes such steps along the lanes, in transposed elements."""
    if step is None:
        return _GATHERING_COST
    return 0 if step in (0, 1) else 1


def _build(sch: Schedule, products: list[MatmulLoops], form: _Form) -> Schedule:
    """The first product is tiled. A second is its twin, and gets copies of its loops inside a block or a tile."""
    loops, *twins = products
    block, cpu = loops.block, cpu_of(sch.state.target)
    compute = sch.get(block).compute
    length, height, depth = (extent(sch, loop) for loop in (form.lanes, form.rows, loops.k))
    scattered, direct = _is_scattered(sch, block, form.lanes), _stores_along(sch, block, form.lanes)
    along_lanes, along_rows = _along(sch, block, form.lanes), _along(sch, block, form.rows)
    widths, heights, width, rows = register_tile(sch, block, length, height)
    dot = None if form.packing == "none" else dot_for(sch, loops, along_lanes if form.packing == "once" else [])
    word = dot.depth if dot else 1
    depth //= word

    taps = prod(extent(sch, loop) for loop in loops.inner_depth)
    usual_depth, block_elements = _DOUBLY_PACKED_DEPTH if form.packs_rows else _USUAL_DEPTH, BLOCK_ELEMENTS
    depth_block = depth if form.epilogue_per_tile else ceil_div(depth, ceil_div(depth * taps, usual_depth))
    if packed_factor(sch, block):
        depth_block = min(depth, ceil_div(depth_block, WHOLE_GROUPS) * WHOLE_GROUPS)
    panel_length = BLOCK_ELEMENTS // (depth_block * taps) if form.rows_outer else _USUAL_PANEL_LENGTH
    if form.packs_rows:
        is_summed_in_place = direct and compute.output in sch.state.program.outputs  # and not in a panel
        panel_length = _DOUBLY_PACKED_LENGTH if is_summed_in_place else _DOUBLY_PACKED_LENGTH // 2
        block_elements = min(length, panel_length) * _DOUBLY_PACKED_ROWS
    lane_parts = 1 if form.keeps_its_rows else ceil_div(length, max(width, panel_length))
    is_threaded = compute.points >= 4 * THREADED_WORK
    # A short call has only the first block along a run-time size, so the other loop must feed all threads.
    lanes_vary, rows_vary = (_has_a_run_time_size(sch, block, loop) for loop in (form.lanes, form.rows))
    if is_threaded and rows_vary and not lanes_vary:
        lane_parts = _for_all_threads(lane_parts, ceil_div(length, width), cpu.threads)
    row_parts = ceil_div(height * max(width, ceil_div(length, lane_parts)), block_elements)
    if is_threaded and lanes_vary and not rows_vary:
        row_parts = _for_all_threads(row_parts, ceil_div(height, rows), cpu.threads)
    batch = prod(extent(sch, loop) for loop in loops.batch)
    while is_threaded and (blocks := batch * lane_parts * row_parts) < 8 * cpu.threads and blocks % cpu.threads:
        # Every block of rows packs the same lanes again.
        if lane_parts < ceil_div(length, width) and not form.keeps_its_rows:
            lane_parts += 1
        else:
            row_parts += 1

    lane_count = choose(sch, widths, width)
    if form.packing == "once":
        for product, position in itertools.product(products, along_lanes):
            its_lanes = product.n if form.lanes is loops.n else product.m
            _pack_once(sch, product, position, its_lanes, lane_count, word)
    k, *in_a_word = sch.split(loops.k, [None, word]) if dot else [loops.k]
    lane_block, lane_tiles, lanes = split_in_three(sch, form.lanes, lane_count, width, lane_parts)
    row_block, row_tiles, unrolled = split_in_three(sch, form.rows, choose(sch, heights, rows), rows, row_parts)
    grid = [*loops.batch, row_block, lane_block] if form.keeps_its_rows else [*loops.batch, lane_block, row_block]
    tiles = [row_tiles, lane_tiles] if form.rows_outer else [lane_tiles, row_tiles]
    if form.epilogue_per_tile:
        pack_at, epilogue_at = grid[-1] if form.rows_outer else lane_tiles, tiles[-1]
        sch.reorder(*grid, *tiles, *loops.outer_depth, k, *loops.inner_depth, unrolled, lanes, *in_a_word)
    else:
        sizes = {size // taps for size in _DEPTHS if 0 < size // taps < depth} | {
            depth_block,
            min(depth, _LONGEST_DEPTH),
        }
        k_block, k = sch.split(k, [None, choose(sch, sorted(sizes), depth_block)])
        pack_at, epilogue_at = k_block if form.rows_outer else lane_tiles, row_block
        sch.reorder(*grid, *loops.outer_depth, k_block, *tiles, k, *loops.inner_depth, unrolled, lanes, *in_a_word)

    if compute.output.dtype is not compute.body.dtype or (compute.output in sch.state.program.outputs and not direct):
        sch.cache_write(block, 0, "local")
    tilings = [_Tiling(block, tiles[0], pack_at, [k, *loops.inner_depth][-1], unrolled, lanes)]
    tilings += [_beside(sch, tilings[0], twin.block, epilogue_at) for twin in twins]
    for epilogue in attach_epilogue(sch, block, epilogue_at):
        _vectorize_epilogue(sch, loops_below(sch, epilogue, epilogue_at), form, direct)
    shared = SharedChoices(sch)
    for tiling in tilings:
        packed = packed_factor(sch, tiling.block)
        unpacked = packed and unpacking_copy(sch, tiling.block, packed)
        if packed and unpacked and packed.position in along_rows:
            unpack_along_terms(sch, unpacked, tiling.tiles, has_words=bool(dot))
        for position in along_lanes if form.packing == "panel" else []:
            is_unpacked = packed and packed.position == position
            if unpacked and is_unpacked and not (scattered[position] or dot):
                sch.compute_at(panel := unpacked, tiling.pack_at)
            else:
                panel = _panel(sch, tiling.block, position, tiling.pack_at, with_prologue=not (dot or is_unpacked))
                if unpacked and is_unpacked:
                    unpack_along_terms(sch, unpacked, tiling.pack_at, has_words=bool(dot))
            outer = loops_below(sch, panel, tiling.pack_at)
            for _ in (lanes, *in_a_word):
                sch.vectorize(outer.pop())
            if scattered[position] and outer:
                sch.vectorize(merge_trailing(sch, panel, outer[-1 - len(loops.inner_depth) :])[1])
        for position in along_rows if form.packs_rows else []:
            _pack_rows(sch, tiling.block, position, k_block)
        if dot:
            sch.tensorize(tiling.lanes, dot.name)
        else:
            sch.vectorize(tiling.lanes)
        sch.unroll(tiling.rows)
        sch.annotate(tiling.depth, "unroll_factor", shared("unroll_factor", [1, 2, 4], 4 if taps > 1 else 2))
        if form.packs_rows:  # or the copies for a whole pass would wait for memory, with nothing to compute meanwhile
            sch.annotate(k_block, "prefetch", 1)
        else:
            sch.annotate(tiling.tiles, "prefetch", shared("prefetch", [0, 1], 1))
    if is_threaded:
        parallelize(sch, grid)
        for loop in () if form.keeps_its_rows else (lane_block, row_block):
            sch.annotate(loop, "thread_schedule", "dynamic")
    return sch


def _has_a_run_time_size(sch: Schedule, block: BlockRV, loop: LoopRV) -> bool:
    node, var = sch.get(block), sch.get(loop).var
    axes = (axis for guard in node.compute.store.run_time_bounds for axis in guard.index.vars)
    return any(axis in node.bindings and var in node.bindings[axis].vars for axis in axes)


def _for_all_threads(parts: int, tiles: int, threads: int) -> int:
    """At least so many parts, and a number that the threads and, if that can be, the tiles divide evenly into."""
    counts = range(ceil_div(parts, threads) * threads, min(tiles, 4 * max(parts, threads)) + 1, threads)
    return next((count for count in counts if tiles % count == 0), min(tiles, counts.start))


def _beside(sch: Schedule, tiling: _Tiling, twin: BlockRV, home: LoopRV) -> _Tiling:
    sch.compute_with(twin, home)
    originals = map(sch.get, loops_below(sch, tiling.block, home))
    copies = dict(zip(originals, loops_below(sch, twin, home)))
    return _Tiling(twin, *(copies.get(sch.get(loop), loop) for loop in tiling[1:]))


def _pack_once(sch: Schedule, loops: MatmulLoops, position: int, lanes: LoopRV, width: object, word: int) -> None:
    """Copy a frozen factor into strips as wide as the register tile, in the order in which they are read."""
    node = sch.get(loops.block)
    axes = [axis for axis in node.compute.all_axes if axis in node.compute.loads[position].vars]
    around = [sch.get(loop).var for loop in sch.get_loops(loops.block)]
    as_fused = by_stride(axes, largest_load(node.compute))

    def place(dim: int) -> tuple[int, int]:
        return max((around.index(var) for var in node.bindings[axes[dim]].vars), default=-1), as_fused.index(axes[dim])

    copy = sch.cache_read(loops.block, position, "global", sorted(range(len(axes)), key=place))
    sch.pack_layout(copy, [node.bindings[axis].as_var for axis in axes].index(sch.get(lanes).var), width)
    if word > 1:
        terms = max((dim for dim, axis in enumerate(axes) if axis in node.compute.reduce_axes), key=place)
        sch.pack_layout(copy, terms, word)


def _prologue(sch: Schedule, block: BlockRV, position: int) -> Block | None:
    """The elementwise block behind a load, unless the load's windows overlap, which would repeat its work."""
    node, nest = sch.get(block), sch.state
    load = node.compute.loads[position]
    for producer in nest.producers(node):
        is_private = nest.consumers(producer) == [node] and producer.output not in nest.program.outputs
        is_plain = is_untouched(producer) and not producer.compute.reducer and not is_frozen(nest, producer)
        is_plain = is_plain and not unpacks(nest, producer)  # which must be done along memory
        reads = prod(axis.extent for axis in node.compute.all_axes if axis in load.vars)
        if producer.output == load.buffer and is_private and is_plain and reads <= producer.compute.points:
            return producer
    return None


def _panel(sch: Schedule, block: BlockRV, position: int, loop: LoopRV, with_prologue: bool) -> BlockRV:
    """A local copy of one factor under `loop`, which may compute the factor's prologue on the way."""
    prologue = _prologue(sch, block, position) if with_prologue else None
    panel = sch.cache_read(block, position, "local")
    if prologue:
        sch.compute_inline(sch.get_block(prologue.name))
    sch.compute_at(panel, loop)
    return panel


def _pack_rows(sch: Schedule, block: BlockRV, position: int, loop: LoopRV) -> None:
    """The copy reads along memory, and writes a strip for each register tile."""
    tiles, *depth, rows = loops_below(sch, _panel(sch, block, position, loop, with_prologue=True), loop)
    sch.reorder(*depth, tiles, rows)
    sch.vectorize(rows)


def _vectorize_epilogue(sch: Schedule, loops: list[LoopRV], form: _Form, direct: bool) -> None:
    """Sweep the block in the order of the output, transposing if that crosses the accumulators' lanes."""
    if form.epilogue_per_tile:
        _rows, tile_lanes, *_ = loops
        sch.vectorize(tile_lanes)
        return
    outer_tiles, inner_tiles, tile_rows, tile_lanes, *_ = loops
    lane_tiles, row_tiles = (inner_tiles, outer_tiles) if form.rows_outer else (outer_tiles, inner_tiles)
    lanes, rows = [lane_tiles, tile_lanes], [row_tiles, tile_rows]
    outer, inner = (rows, lanes) if direct else (lanes, rows)
    sch.reorder(*outer, *inner)
    sch.vectorize(sch.fuse(*inner))
    if not direct:
        sch.vectorize(sch.fuse(*outer))
