"""Elementwise blocks in Triton: one program for each tile."""

from __future__ import annotations

from functools import partial

from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.elementwise import cut_into_tiles
from torch_autosched.search.rules.steps import choose, nearest, parallelize
from torch_autosched.search.rules.traits import is_costly, is_frozen
from torch_autosched.search.rules.updates import attach_followers
from torch_autosched.search.targets.gpu.steps import finish_kernel, joined_a_neighbour

_TILE = 1024  # elements


class TileElementwise:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node = sch.get(block)
        if node.compute.reducer or not (node.compute.axes or sch.state.program.contested_inputs):
            return [sch]
        sch = sch.copy()
        if node.compute.axes:
            tile_elementwise(sch, block)
        else:
            attach_followers(sch, block, sch.add_unit_loop(block))
        return [sch]


def tile_elementwise(sch: Schedule, block: BlockRV) -> LoopRV:
    """Returns the innermost loop of its grid."""
    # Choices for what runs only once would dilute the search.
    pick = nearest if is_frozen(sch.state, sch.get(block)) else partial(choose, sch)
    tiles = cut_into_tiles(sch, block, _TILE, pick, pads_rows=True)
    lanes = [*filter(None, [tiles.rows]), tiles.lanes]
    if tiles.rows and not tiles.transposes and not is_costly(sch.get(block).compute):
        # In a flat tile each thread loads what it needs of a broadcast row. Otherwise that goes through shared memory.
        lanes = [sch.fuse(*lanes)]
    for loop in lanes:
        sch.vectorize(loop)
    parallelize(sch, tiles.grid)
    attach_followers(sch, block, tiles.grid[-1])
    if not joined_a_neighbour(sch, block):
        sch.annotate(block, "num_warps", pick([1, 2, 4, 8], 4))
        finish_kernel(sch, block)
    return tiles.grid[-1]
