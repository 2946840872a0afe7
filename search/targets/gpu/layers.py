"""Layers that share a kernel in Triton, so that what passes between them stays in registers.

A product's programs take whole rows, where a norm follows it. A window before a product, such as a depthwise
convolution's, is computed as that product's factor. Two narrow products in a row are a chain like attention's.
"""

from __future__ import annotations

from contextlib import suppress

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import Depth, MatmulLoops, fastest_instruction, matmul_loops
from torch_autosched.search.rules.layers import Layer, as_layers, layer_reductions
from torch_autosched.search.rules.rows import row_length
from torch_autosched.search.rules.steps import (
    attach_consumers,
    attach_epilogue,
    choose,
    extent,
    loops_below,
    parallelize,
    powers_of_two,
)
from torch_autosched.search.rules.traits import ancestors, is_untouched
from torch_autosched.search.targets.gpu.steps import finish_kernel, make_tile, warp_counts

_WIDEST = 512  # columns of a product that one program holds
_USUAL_ACCUMULATORS = 64 * 256
_USUAL_STEP = 32
_MOST_TAPS = 25


class ShareOneKernel:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        nest, node = sch.state, sch.get(block)
        with suppress(ScheduleError):
            if _precedes_a_norm(nest, node):
                return [_with_whole_rows(sch.copy(), block)]
            if (reductions := layer_reductions(nest))[:1] == [node] and _is_window_and_product(reductions):
                start = sch.copy()
                return [_with_window_inside(start, *as_layers(start, reductions))]
        return [sch]


def _precedes_a_norm(nest: Nest, block: Block) -> bool:
    """Whether it is the only product, and all other reductions come after it and run along its rows."""
    if not (shape := as_contraction(block.compute)) or nest.program.writes or nest.program.scans:
        return False
    others = [other for other in nest.blocks if other.compute.reducer and other is not block]
    return bool(others) and all(
        row_length(other.compute) == shape.columns[-1].extent
        and not as_contraction(other.compute)
        and block in ancestors(nest, other)
        for other in others
    )


def _is_window_and_product(reductions: list[Block]) -> bool:
    are_products = [as_contraction(block.compute) is not None for block in reductions]
    return are_products == [False, True] and row_length(reductions[0].compute) <= _MOST_TAPS


def _with_whole_rows(sch: Schedule, block: BlockRV) -> Schedule:
    loops, program, _ = _tiled(sch, block)
    for member in attach_consumers(sch, program, lambda _: True, is_grid=True):
        for loop in loops_below(sch, member, program):
            sch.vectorize(loop)
    if any(other.compute.reducer and is_untouched(other) for other in sch.state.blocks):
        raise ScheduleError("the norm cannot follow the product")
    return _finished(sch, loops, program, stages=3)


def _with_window_inside(sch: Schedule, window: Layer, product: Layer) -> Schedule:
    loops, program, step = _tiled(sch, product.reduction, is_a_dot_yet=False)
    tile = loops_below(sch, product.reduction, step)
    attach_epilogue(sch, product.reduction, program)
    sch.compute_at(window.tail, step)
    for loop in loops_below(sch, window.tail, step):
        sch.vectorize(loop)
    sch.compute_at(window.reduction, step)
    own = loops_below(sch, window.reduction, step)
    taps = [loop for loop in own if sch.get(loop).var in sch.get(window.reduction).reduce_vars]
    results = [loop for loop in own if loop not in taps]
    sch.reorder(*taps, *results)
    for loop in taps:
        sch.unroll(loop)
    for loop in (loop for loop in results if sch.get(loop).kind != "vector"):
        sch.vectorize(loop)
    make_tile(sch, product.reduction, tile)
    return _finished(sch, loops, program, stages=1)


def _tiled(sch: Schedule, block: BlockRV, is_a_dot_yet: bool = True) -> tuple[MatmulLoops, LoopRV, LoopRV]:
    """In tiles of whole rows. Also gives the loop over those, and that over the steps along K."""
    loops = matmul_loops(sch, block, lambda sch, terms: Depth([], sch.fuse(*terms) if terms[1:] else terms[0], []))
    assert loops is not None
    width, dot = next_power_of_two(extent(sch, loops.n)), fastest_instruction(sch, block)
    if width > _WIDEST or not dot:
        raise ScheduleError(f"no tile holds a row of {sch.get(block)}")
    heights = powers_of_two(16, 128, extent(sch, loops.m))
    program, rows = sch.split(loops.m, [None, choose(sch, heights, min(64, _USUAL_ACCUMULATORS // width))])
    steps = powers_of_two(dot.depth, 128, extent(sch, loops.k))
    step, depth = sch.split(loops.k, [None, choose(sch, steps, _USUAL_STEP)])
    sch.reorder(program, step, rows, loops.n, depth)
    if is_a_dot_yet:
        make_tile(sch, block, [rows, loops.n, depth])
    return loops, program, step


def _finished(sch: Schedule, loops: MatmulLoops, program: LoopRV, stages: int) -> Schedule:
    parallelize(sch, [*loops.batch, program])
    is_wide = extent(sch, loops.n) > 128
    sch.annotate(loops.block, "num_warps", choose(sch, warp_counts(sch, 2, 8), 8 if is_wide else 4))
    sch.annotate(loops.block, "num_stages", choose(sch, [1, 2, 3, 4], stages))
    finish_kernel(sch, loops.block)
    return sch
