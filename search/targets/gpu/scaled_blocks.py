"""A product whose terms come in blocks, each with scales of its own, as in DeepSeek's float8.

Its definition has a product for each block, and then a weighted sum of those. A program takes its tile through both a
block at a time, so the blocks' products are never stored.
"""

from __future__ import annotations

from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import (
    attach_epilogue,
    choose,
    extent,
    parallelize,
    powers_of_two,
)
from torch_autosched.search.targets.gpu.steps import (
    TMA_POINTS,
    finish_kernel,
    make_tile,
    offer_tma_loads,
    warp_counts,
)

_LONGEST_BLOCK = 256  # terms, which one dot takes
_USUAL_SIDE = 128  # a program holds two tiles of accumulators


def total_of_blocks(nest: Nest, product: Block) -> Block | None:
    """The sum along its first axis, if that is all that reads it."""
    compute, shape, readers = product.compute, as_contraction(product.compute), nest.consumers(product)
    if not shape or len(readers) != 1 or product.output in nest.program.outputs or len(compute.axes) != 3:
        return None
    total = readers[0].compute
    has_short_blocks = len(compute.reduce_axes) == 1 and compute.reduce_axes[0].extent <= _LONGEST_BLOCK
    reads = [load.indices for load in total.loads if load.buffer == product.output]
    is_its_sum = total.reducer == "add" and reads == [tuple(axis.index for axis in total.reduce_axes + total.axes)]
    return readers[0] if has_short_blocks and is_its_sum and len(total.reduce_axes) == 1 else None


def block_by_block(sch: Schedule, product: BlockRV, total: BlockRV) -> Schedule:
    blocks, rows, columns, terms = sch.get_loops(product)
    (m, m_tile), (n, n_tile) = (
        sch.split(loop, [None, choose(sch, powers_of_two(16, _USUAL_SIDE, extent(sch, loop)), _USUAL_SIDE)])
        for loop in (rows, columns)
    )
    sch.reorder(m, n, blocks, m_tile, n_tile, terms)
    make_tile(sch, product, [m_tile, n_tile, terms])
    parallelize(sch, [m, n])
    sch.reverse_compute_at(total, blocks)
    attach_epilogue(sch, total, n)
    offer_tma_loads(sch, product, sch.get(product).compute.points >= TMA_POINTS)
    sch.annotate(product, "num_warps", choose(sch, warp_counts(sch, 4, 8), 8))
    sch.annotate(product, "num_stages", choose(sch, [2, 3, 4, 5], 3))
    finish_kernel(sch, product)
    return sch
