"""Scans. As in PyTorch, floating-point totals are kept in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from torch_autosched.lowering.backends.cpu.lanes import SCALAR
from torch_autosched.lowering.backends.cpu.values import VectorWriter, identifier
from torch_autosched.lowering.codegen.order import loops_in_sequence, place_in_sequence
from torch_autosched.lowering.codegen.plan import Statement, Step
from torch_autosched.lowering.codegen.writer import Writer, bare
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import const
from torch_autosched.lowering.ir.index import Guard, Var
from torch_autosched.lowering.ir.scan import SCAN_IDENTITIES

_MOST_TOTALS = 2048  # they are on the stack


class RunningTotals:
    """Of one statement: one for each iteration of the loops inside its `start` that go across the scan."""

    def __init__(self, statement: Statement, lane: Var, out: Writer, writer_for: Callable[[Var], VectorWriter]) -> None:
        assert statement.scan
        self._out, self._lane, self._combiner = out, lane, statement.scan.combiner
        self._stored, dims = statement.store.dtype, [statement.scan.dim]
        self._dtype = DType.float64 if self._stored.is_float else self._stored
        loops = loops_in_sequence(statement, dims, [lane])
        self.start: Step = loops[0] if loops else statement
        inside = statement.loops[statement.loops.index(loops[0]) :] if loops else ()
        self._across = [loop.var for loop in inside if loop not in loops]
        if any(loop.kind == "parallel" for loop in inside):
            raise LoweringError(f"threads would share the totals of {statement.block}; reorder parallel loops outwards")
        if prod(var.extent for var in (*self._across, lane)) > _MOST_TOTALS:
            raise LoweringError(f"{statement.block} would keep more than {_MOST_TOTALS} totals; reorder loops outwards")
        self._is_along_lanes = lane in place_in_sequence(statement, dims).vars
        self._vectors, self._totals = writer_for(lane), writer_for(SCALAR.var if self._is_along_lanes else lane)
        self._name = out.names.fresh(f"{statement.block.name}_so_far")

    def open(self) -> None:
        count, element = prod(var.extent for var in self._across), self._totals.type(self._dtype)
        (identity,) = self._totals.values([const(SCAN_IDENTITIES[self._combiner], self._dtype)])
        self._out.line(f"{element} {self._name}{''.join(f'[{var.extent}]' for var in self._across) or '[1]'};")
        self._out.line(f"for (long n = 0; n < {count}; n++) (({element} *){self._name})[n] = {identity};")

    def of(self, terms: str, lane_guards: Sequence[Guard]) -> str:
        """Both the terms and the totals have the stored type."""
        out, vectors, dtype = self._out, self._vectors, self._dtype
        total = self._name + ("".join(f"[{identifier(out, var)}]" for var in self._across) or "[0]")
        wide = vectors.assign("totals", dtype, vectors.convert(terms, self._stored, dtype))
        if self._is_along_lanes:
            lane, end = identifier(out, self._lane), vectors.lane_end(lane_guards)
            with out.indented(f"for (long {lane} = 0; {lane} < {end}; {lane}++) {{", "}"):
                term = self._totals.call("splat", dtype, f"{wide}[{lane}]")
                out.line(f"{total} = {bare(self._totals.operation(self._combiner, dtype, total, term))};")
                out.line(f"{wide}[{lane}] = {total}[0];")
        else:
            out.line(f"{wide} = {total} = {bare(vectors.operation(self._combiner, dtype, total, wide))};")
        return vectors.convert(wide, dtype, self._stored, then_stored=True)
