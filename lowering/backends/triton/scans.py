"""Scans: each tile is scanned at once, and its last elements are carried to the next."""

from __future__ import annotations

from torch_autosched.lowering.backends.triton.tiles import Tile, TileWriter, literal, operation, shape_of, type_name
from torch_autosched.lowering.codegen.order import loops_in_sequence, place_in_sequence
from torch_autosched.lowering.codegen.plan import Statement
from torch_autosched.lowering.codegen.writer import Writer, bare
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Const, const
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.scan import SCAN_IDENTITIES

LOGADDEXP = """\
@triton.jit
def logaddexp(a, b):
    high = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    distance = tl.where(a == b, 0.0, tl.minimum(a, b) - high)  # two like infinities are 0 apart
    return high + libdevice.log1p(tl.exp(distance))
"""
_ALONG_A_TILE = {
    "add": "tl.cumsum({}, {})",
    "mul": "tl.cumprod({}, {})",
    "logaddexp": "tl.associative_scan({}, {}, logaddexp)",
}


class RunningTotals:
    """Of one statement. If it has `loops` along the scanned dimension, `open` goes before the first."""

    def __init__(self, statement: Statement, out: Writer) -> None:
        assert statement.scan
        self._statement, self._out, self._combiner = statement, out, statement.scan.combiner
        self.dtype, dims = statement.store.dtype.arithmetic, [statement.scan.dim]
        self.loops = loops_in_sequence(statement, dims, statement.tile)
        self._along = [var for var in statement.tile if var in place_in_sequence(statement, dims).vars]
        if len(self._along) > 1:
            raise LoweringError(f"{statement.block} scans along one dimension of its tile; fuse those loops")
        if self.loops and list(statement.loops[statement.loops.index(self.loops[0]) :]) != self.loops:
            raise LoweringError(
                f"the running totals of {statement.block} must be one tile; vectorize the other loops inside "
                f"{self.loops[0].var.name}, or reorder them outwards"
            )
        across = tuple(var for var in statement.tile if var not in self._along)
        self._carry = Tile(out.names.fresh(f"{statement.block.name}_so_far"), across)

    def open(self) -> None:
        self._out.line(f"{self._carry.text} = {self._identity(self._carry.dims)}")

    def of(self, terms: Tile, tiles: TileWriter) -> Tile:
        frame, guards = self._statement.tile, self._statement.guards
        text = terms.within(frame)
        if guards:
            text = f"tl.where({tiles.mask(guards, frame)}, {bare(text)}, {self._identity(frame)})"
        elif terms.dims != frame:
            text = f"tl.broadcast_to({bare(text)}, {shape_of(frame)})"
        for var in self._along:
            text = _ALONG_A_TILE[self._combiner].format(bare(text), frame.index(var))
            text += f".to({type_name(self.dtype)})" if self.dtype.bits < 32 else ""  # Triton widens what it adds up
        if self.loops:
            text = self._combined(self._carry.within(frame), text)
        elif self._combiner == "add" and self.dtype.is_float:  # as in PyTorch, a sum of negative zeros is positive
            text = f"{text} + 0.0"
        totals = Tile(tiles.assign("totals", text), frame)
        if self.loops:
            self._out.line(f"{self._carry.text} = {self._last(totals, tiles)}")
        return totals

    def _last(self, totals: Tile, tiles: TileWriter) -> str:
        if not self._along:
            return totals.text
        var, frame = self._along[0], totals.dims
        nothing = tiles.value(const(-0.0, self.dtype), ())  # a positive zero would change the sign of a negative one
        alone = f"tl.where({tiles.index(var.index, frame)} == {var.hi}, {totals.text}, {nothing})"
        return f"tl.sum({alone}, {frame.index(var)}).to({type_name(self.dtype)})"

    def _combined(self, a: str, b: str) -> str:
        return f"logaddexp({a}, {b})" if self._combiner == "logaddexp" else operation(self._combiner, self.dtype, a, b)

    def _identity(self, dims: tuple[Var, ...]) -> str:
        constant = const(SCAN_IDENTITIES[self._combiner], self.dtype)
        assert isinstance(constant, Const)
        return f"tl.full({shape_of(dims)}, {literal(constant)}, {type_name(self.dtype)})"
