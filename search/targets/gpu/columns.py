"""Several sums down the columns of one matrix, as the gradients of a norm's weights are.

A program takes a band of rows through all of them, and through any reductions along those rows too, as the gradient
of the norm's input has. The band then comes from memory once. A later kernel adds up the bands.
"""

from __future__ import annotations

from contextlib import suppress

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.columns import large_readers, rows_as_one_loop, sums_beside, sums_down_columns
from torch_autosched.search.rules.rows import row_count, row_length, runs_along_memory
from torch_autosched.search.rules.steps import choose, extent, powers_of_two
from torch_autosched.search.rules.traits import is_untouched
from torch_autosched.search.targets.gpu.elementwise import tile_elementwise
from torch_autosched.search.targets.gpu.rows import rows_in_bands
from torch_autosched.search.targets.gpu.steps import finish_kernel, warp_counts

_TILE_ROWS = 16  # and the fewest of a band, whose totals are then an eighth of its bytes in a half type
_TILE_COLUMNS = 256


def in_bands(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """None unless something shares the pass, and there are bands enough to fill the GPU."""
    node, units = sch.get(block), gpu_of(sch.state.target).multiprocessors
    if not sums_down_columns(node.compute) or row_length(node.compute) < _TILE_ROWS * units:
        return []
    if sums_beside(sch.state, node) or _along_the_rows(sch.state, node.compute):
        with suppress(ScheduleError):
            return [_build(sch.copy(), block, units)]
    return []


def _along_the_rows(nest: Nest, column_sum: Compute) -> Block | None:
    def is_of_the_same_matrix(other: Compute) -> bool:
        is_across = (row_count(other), row_length(other)) == (row_length(column_sum), row_count(column_sum))
        return is_across and not set(other.reads).isdisjoint(column_sum.reads) and runs_along_memory(other)

    reductions = (b for b in nest.blocks if b.compute.reducer and is_untouched(b) and not as_contraction(b.compute))
    return next((block for block in reductions if is_of_the_same_matrix(block.compute)), None)


def _build(sch: Schedule, block: BlockRV, units: int) -> Schedule:
    compute, others = sch.get(block).compute, sums_beside(sch.state, sch.get(block))
    rows, along = row_length(compute), _along_the_rows(sch.state, compute)
    heights = powers_of_two(_TILE_ROWS, 1024, rows // units)
    height = choose(sch, heights, max(2 * _TILE_ROWS, next_power_of_two(rows // (4 * units))))
    width = choose(sch, powers_of_two(32, 2 * _TILE_COLUMNS, row_count(compute)), _TILE_COLUMNS)
    partials = [_partial_sums(sch, one, height, width) for one in (block, *(sch.get_block(b.name) for b in others))]
    leader, band = partials[0]
    for _, its_band in partials[1:]:
        sch.merge(its_band, band)
    if along:
        sch.merge(rows_in_bands(sch, sch.get_block(along.name), height), band)
    for name in (compute.name, *(other.name for other in others)):
        for reader in large_readers(sch, name, compute.points):
            tile_elementwise(sch, reader)
    sch.annotate(leader, "num_warps", choose(sch, warp_counts(sch, 2, 16), 8))
    finish_kernel(sch, leader)
    return sch


def _partial_sums(sch: Schedule, block: BlockRV, height: object, width: object) -> tuple[BlockRV, LoopRV]:
    """Their block, and its loop over bands."""
    spatial, rows = rows_as_one_loop(sch, block)
    band, row = sch.split(rows, [None, height])
    partial = sch.rfactor(band, 0)
    step, row = sch.split(row, [None, min(_TILE_ROWS, extent(sch, row))])
    tiles, lanes = sch.split(spatial[-1], [None, width])
    sch.reorder(band, *spatial[:-1], tiles, step, row, lanes)
    for loop in (row, lanes):
        sch.vectorize(loop)
    sch.parallel(band)
    return partial, band
