"""Elementwise blocks in Triton: one program for each tile."""

from __future__ import annotations

from functools import partial

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.elementwise import cut_into_tiles
from torch_autosched.search.rules.steps import attach_epilogue, choose, nearest, parallelize
from torch_autosched.search.rules.traits import is_frozen

_TILE = 1024  # elements


class TileElementwise:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node = sch.get(block)
        if node.compute.reducer or not node.compute.axes:
            return [sch]
        # Choices for what runs only once would dilute the search.
        is_searched, sch = not is_frozen(sch.state, node), sch.copy()
        pick = partial(choose, sch) if is_searched else nearest
        tiles = cut_into_tiles(sch, block, _TILE, pick, pads_rows=True)
        sch.vectorize(tiles.lanes)
        if tiles.rows:
            sch.vectorize(tiles.rows)
        parallelize(sch, tiles.grid)
        attach_epilogue(sch, block, tiles.grid[-1])
        sch.annotate(block, "num_warps", pick([1, 2, 4, 8], 4))
        return [sch]
