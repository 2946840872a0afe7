"""Elementwise blocks on the CPU: vectors along each row of a tile."""

from __future__ import annotations

from functools import partial

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.elementwise import cut_into_tiles
from torch_autosched.search.rules.steps import choose, nearest, parallelize
from torch_autosched.search.rules.traits import COSTLY_OPERATIONS, is_costly, is_frozen
from torch_autosched.search.rules.updates import attach_followers
from torch_autosched.search.targets.cpu.threads import threading_choices

_TILE = 4096  # elements
_MINOR = 0.01  # of a task's operations


class TileElementwise:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, nest = sch.get(block), sch.state
        if node.compute.reducer or not node.compute.axes:
            return [sch]
        work = node.compute.points * (COSTLY_OPERATIONS if is_costly(node.compute) else 1)
        choices = threading_choices(work)
        if is_frozen(nest, node) or work < _MINOR * nest.program.flops:  # choices for so little would dilute the search
            return [tile_elementwise(sch.copy(), block, choices[0], is_searched=False)]
        return [tile_elementwise(sch.copy(), block, is_threaded, is_searched=True) for is_threaded in choices]


def tile_elementwise(sch: Schedule, block: BlockRV, is_threaded: bool, is_searched: bool) -> Schedule:
    # A loop needs no power of two, and a whole row needs no guard.
    tiles = cut_into_tiles(sch, block, _TILE, partial(choose, sch) if is_searched else nearest, pads_rows=False)
    sch.vectorize(tiles.lanes)
    if tiles.rows and tiles.transposes:
        sch.vectorize(tiles.rows)
    if is_threaded:
        parallelize(sch, tiles.grid)
    attach_followers(sch, block, tiles.grid[-1])
    return sch
