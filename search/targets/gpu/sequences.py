"""Scans and writes in order, in Triton: each program takes a few sequences from end to end, side by side."""

from __future__ import annotations

from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.sequences import dims_in_order, sequence_innermost
from torch_autosched.search.rules.steps import choose, extent, parallelize, powers_of_two

_TILE = 2048  # elements
_SIDE_BY_SIDE = 32  # sequences that fill a line of the cache, where they are neighbours in memory


class FollowSequences:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if not (dims := dims_in_order(sch.state, sch.get(block))):
            return [sch]
        sch = sch.copy()
        grid, steps, runs_along_memory = sequence_innermost(sch, block, dims)
        tile, width = [], _SIDE_BY_SIDE
        if sch.state.program.scan_of(sch.get(block).output):  # a write takes its steps one by one
            count = extent(sch, steps[0])
            length = min(next_power_of_two(count), _TILE if runs_along_memory else _TILE // _SIDE_BY_SIDE)
            step, along = sch.split(steps[0], [None, choose(sch, powers_of_two(1, 4 * _TILE, count)[-8:], length)])
            steps, tile, width = [step], [along], max(1, _TILE // 4 // length) if runs_along_memory else width
        if grid:
            grid[-1], across = sch.split(
                grid[-1], [None, choose(sch, powers_of_two(1, 256, extent(sch, grid[-1])), width)]
            )
            tile = [across, *tile] if runs_along_memory else [*tile, across]
            sch.reorder(grid[-1], *steps, *tile)
        for loop in tile:
            sch.vectorize(loop)
        if not grid and not tile:  # with no tile at all, the next rule would take the block for untouched
            sch.vectorize(sch.split(steps[-1], [None, 1])[1])
        parallelize(sch, grid)
        sch.annotate(block, "num_warps", choose(sch, [1, 2, 4, 8], 4 if len(tile) > bool(grid) else 1))
        return [sch]
