"""Reductions on the CPU: a thread takes a few rows through a reduction and all that follows it."""

from __future__ import annotations

from math import inf

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.columns import attach_sums_beside
from torch_autosched.search.rules.rows import (
    LONG_ROW,
    SMALLEST_PART,
    Member,
    attach_row_by_row,
    inline_row_sized_blocks,
    row_length,
    rows_outermost,
    runs_along_memory,
    with_rows_split,
)
from torch_autosched.search.rules.steps import (
    TileSizes,
    choose,
    extent,
    loops_below,
    merge_trailing,
    parallelize,
    powers_of_two,
)
from torch_autosched.search.targets.cpu.columns import in_bands
from torch_autosched.search.targets.cpu.matrix_vector import in_streams, strip_by_strip
from torch_autosched.search.targets.cpu.threads import threading_choices
from torch_autosched.search.targets.cpu.twins import with_twin

_KEPT_ELEMENTS = 1 << 16  # the most that is kept for later blocks, and not computed again
_USUAL_ACROSS = 64  # rows of a tile, where rows are closer together than their elements
_ROWS_PER_THREAD = 4  # with fewer, the threads finish unevenly
_VECTORS = 4  # at a time, whose sums hide each other's latency


class SplitLongRows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if banded := in_bands(sch, block):
            return banded
        return with_rows_split(sch, block, _ROWS_PER_THREAD * cpu_of(sch.state.target).threads, LONG_ROW, SMALLEST_PART)


class FuseRows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if not sch.get(block).compute.reducer:
            return [sch]
        work = _most_points_from(sch.state, sch.get(block))
        if strips := strip_by_strip(sch, block):
            return strips
        streamed = in_streams(sch, block)
        block, twin = with_twin(sch, block)
        return streamed + [_build(sch.copy(), block, twin, is_threaded) for is_threaded in threading_choices(work)]


def _most_points_from(nest: Nest, block: Block) -> int:
    reached = [block]
    for other in nest.blocks:
        if any(earlier.output in other.compute.reads for earlier in reached):
            reached.append(other)
    return max(other.compute.points for other in reached)


def _build(sch: Schedule, block: BlockRV, twin: BlockRV | None, is_threaded: bool) -> Schedule:
    """The lanes run along a row if its elements are contiguous, and otherwise across the rows."""
    compute, lanes = sch.get(block).compute, cpu_of(sch.state.target).lanes
    is_along, length = runs_along_memory(compute), row_length(compute)
    spatial, reducing = rows_outermost(sch, block)
    members = [Member(block, reducing)]
    if spatial:
        if is_long := length * (1 if is_along else _USUAL_ACROSS) > _KEPT_ELEMENTS:
            inline_row_sized_blocks(sch, compute)
        outer, rows = merge_trailing(sch, block, spatial)
        rows, row_tile = sch.split(rows, [None, choose(sch, *_tile_heights(extent(sch, rows), lanes, is_along))])
        if not is_along:
            sch.vectorize(row_tile)
        if is_threaded:
            parallelize(sch, [*outer, rows])
        home = row_tile if is_along else rows
        if twin:
            sch.compute_with(twin, home)
            members.append(Member(twin, loops_below(sch, twin, home)))
        else:
            members += attach_sums_beside(sch, block, home)
        members += attach_row_by_row(sch, home, _KEPT_ELEMENTS if is_long else inf)

    if is_along:
        widths = [lanes * count for count in (1, 2, _VECTORS) if count == 1 or lanes * count <= length]
        width = choose(sch, widths, _VECTORS * lanes)
        for member in members:
            if not _tile_across(sch, *member):
                _tile_row(sch, member, width)
    return sch


def _tile_heights(rows: int, lanes: int, is_along: bool) -> TileSizes:
    if is_along:
        return TileSizes(powers_of_two(1, 16, rows), 1)
    return TileSizes([min(rows, lanes * count) for count in (1, 2, 4, 8)], min(rows, _VECTORS * lanes))


def _tile_row(sch: Schedule, member: Member, width: object) -> None:
    """Vectorize one block's innermost loop along the row. A reduction keeps `width` partial results."""
    if along := member.along_the_row(sch):
        _, inner = merge_trailing(sch, member.block, along)
        if sch.get(member.block).compute.reducer:
            _, inner = sch.split(inner, [None, width])
        sch.vectorize(inner)


def _tile_across(sch: Schedule, block: BlockRV, loops: list[LoopRV]) -> bool:
    """Vectorize the results of a row that weighs the rows of a matrix, as one query does attention's values."""
    node = sch.get(block)
    reducing = [loop for loop in loops if sch.get(loop).var in node.reduce_vars]
    spatial = [loop for loop in loops if loop not in reducing and extent(sch, loop) > 1]
    if not reducing or not spatial or runs_along_memory(node.compute):
        return False
    tiles, lanes = sch.split(
        spatial[-1], [None, min(extent(sch, spatial[-1]), _VECTORS * cpu_of(sch.state.target).lanes)]
    )
    sch.reorder(tiles, *reducing, lanes)
    sch.vectorize(lanes)
    return True
