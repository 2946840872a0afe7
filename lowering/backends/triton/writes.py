"""Stores whose elements may have one place: atomic ones, or else one after another."""

from __future__ import annotations

from torch_autosched.lowering.backends.triton.tiles import Tile, TileWriter, convert, operation, type_name
from torch_autosched.lowering.codegen.order import loops_in_sequence, place_in_sequence
from torch_autosched.lowering.codegen.plan import Statement
from torch_autosched.lowering.codegen.writer import Writer, bare
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.dtype import DType


def store_colliding(statement: Statement, value: Tile, tiles: TileWriter, out: Writer) -> None:
    write, dtype, frame = statement.write, statement.store.dtype, statement.tile
    assert write and statement.place
    address, mask = tiles.destination(statement.place, statement.guards, frame)
    text = value.within(frame)
    if write.reducer and not write.in_order:
        text = with_winning_nans(text, dtype, write.reducer)
        out.line(f'tl.atomic_{write.reducer}({address}, {bare(text)}{mask}, sem="relaxed")')
        return
    loops_in_sequence(statement, write.colliding_dims, ())
    if not place_in_sequence(statement, write.colliding_dims).vars.isdisjoint(frame):
        raise LoweringError(f"{statement.block} writes in order, so vectorize only loops whose places differ")
    if write.reducer:
        address, wide = tiles.assign("place", address), DType.int32 if dtype is DType.bool else dtype.arithmetic
        held = convert(tiles.assign("held", f"tl.load({address}{mask})"), dtype, wide)
        text = convert(operation(write.reducer, wide, held, convert(text, dtype, wide)), wide, dtype)
        out.line("tl.debug_barrier()  # several threads may hold one element")
    out.line(f"tl.store({address}, {bare(text)}{mask})")
    out.line("tl.debug_barrier()  # the next element may have the same place")


def with_winning_nans(text: str, dtype: DType, reducer: str) -> str:
    """An atomic maximum or minimum compares bits. So a NaN wins, as PyTorch's does, only with the right sign."""
    if reducer not in ("max", "min") or not dtype.is_float:
        return text
    bits = (1 << dtype.bits - 1) - 1 if reducer == "max" else -1
    nan = f"tl.full((), {bits}, tl.int{dtype.bits}).to({type_name(dtype)}, bitcast=True)"
    return f"tl.where({text} == {text}, {text}, {nan})"
