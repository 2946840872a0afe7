"""Which reads can take an earlier statement's tile from registers, and how they see it."""

from itertools import permutations
from typing import NamedTuple

from torch_autosched.lowering.backends.triton.limits import outer_loops
from torch_autosched.lowering.backends.triton.tiles import Tile, TileWriter, shape_of
from torch_autosched.lowering.codegen.plan import Statement
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.region import HalfRead, half_read


class Match(NamedTuple):
    """`dims` gives the reader's tile dimension for each of the writer's."""

    dims: dict[Var, Var]
    half: HalfRead | None = None

    def seen(self, written: Tile, tiles: TileWriter) -> Tile:
        tile = Tile(written.text, tuple(self.dims[dim] for dim in written.dims))
        return _one_half_twice(tile, self.half, tiles) if self.half and self.half.var in tile.dims else tile


def match_tile(writer: Statement, reader: Statement, load: Load) -> Match | None:
    """If the reader takes that very tile: whole, or one lane of each pair."""
    home = outer_loops(writer)
    written = [var for var in writer.tile if var in writer.store.vars]
    if reader.loops[: len(home)] != home:
        return None
    halves = []
    for order in permutations(reader.tile, len(written)):
        if all(ours.extent == theirs.extent for ours, theirs in zip(order, written)):
            store = writer.store.substitute({theirs: ours.index for ours, theirs in zip(order, written)})
            if store.indices == load.indices:
                return Match(dict(zip(written, order)))
            # A load that moves along no lane would gain a dimension, which the reader's own store may not have.
            if (half := half_read(store, load, order)) and half.var in load.vars:
                halves.append(Match(dict(zip(written, order)), half))
    return next(iter(halves), None)


def _one_half_twice(tile: Tile, half: HalfRead, tiles: TileWriter) -> Tile:
    """Where one thread holds both lanes of a pair, as it does after a dot, these steps only rename registers."""
    axis, shape = tile.dims.index(half.var), shape_of(tile.dims)
    paired = (*shape[:axis], half.var.extent // (2 * half.distance), 2, half.distance, *shape[axis + 1 :])
    pairs_last = (*(dim for dim in range(len(paired)) if dim != axis + 1), axis + 1)
    back = tuple(map(pairs_last.index, range(len(paired))))
    halves = tiles.assign("halves", f"tl.split(tl.permute(tl.reshape({tile.text}, {paired}), {pairs_last}))")
    chosen = f"{halves}[{int(half.is_upper)}]"
    twice = f"tl.reshape(tl.permute(tl.join({chosen}, {chosen}), {back}), {shape})"
    return Tile(tiles.assign("upper" if half.is_upper else "lower", twice), tile.dims)
