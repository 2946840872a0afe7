"""Which part of a reduction runs in registers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from torch_autosched.lowering.backends.cpu.lanes import Lanes
from torch_autosched.lowering.backends.cpu.panels import Panel
from torch_autosched.lowering.codegen.plan import For, Statement, statements_in
from torch_autosched.lowering.codegen.sums import Blocks, blocks_for, longest_chain
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Load, loads
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.region import is_one_to_one


@dataclass(frozen=True)
class RegisterTile:
    """Accumulators live across `loops`: the innermost reducing loops, and the unrolled ones among them.

    There is one for each iteration of the `spatial` and `partial` loops. Further reducing loops `outside`
    make the tile a partial result, which is combined with the one in memory.

    A long sum goes in `blocks` within the tile, and keeps a `carry` beside each result in memory.
    """

    loops: tuple[For, ...]
    spatial: tuple[Var, ...]
    partial: tuple[Var, ...]
    outside: tuple[Var, ...]
    blocks: Blocks | None
    carry: Load | None  # what adding the earlier partial results has rounded off


def register_tile(statement: Statement, lanes: Lanes, panel: Panel | None) -> RegisterTile:
    start = len(statement.loops)
    for depth, loop in reversed(list(enumerate(statement.loops))):
        if any(load.buffer == statement.store.buffer for s in statements_in(loop.body) for load in loads(s.value)):
            break  # the result so far is read in this loop
        if loop.var in statement.reduce_vars:
            start = depth
        elif loop.kind != "unrolled":
            break
    inside = statement.loops[start:]
    outside = tuple(loop.var for loop in statement.loops[:start] if loop.var in statement.reduce_vars)
    if outside:
        _check_partial_results(statement, lanes, panel)
    spatial = tuple(loop.var for loop in inside if loop.var not in statement.reduce_vars)
    longest = longest_chain(statement)
    blocks = blocks_for([loop for loop in inside if loop.var not in spatial + lanes.partial_sums], longest)
    needs_carry = longest is not None and prod(var.extent for var in outside) > longest
    carry = carry_of(statement.store) if needs_carry else None
    return RegisterTile(inside, spatial, lanes.partial_sums, outside, blocks, carry)


def carry_of(result: Load) -> Load:
    return Load(replace(result.buffer, name=f"{result.buffer.name}_rounding_carry"), result.indices)


def _check_partial_results(statement: Statement, lanes: Lanes, panel: Panel | None) -> None:
    block = statement.block
    if statement.store.dtype is not statement.value.dtype:
        raise LoweringError(
            f"{block} would round its partial results to {statement.store.dtype}; cache_write it, "
            "or move its reducing loops innermost"
        )
    if block.on_demand:  # an element that is visited twice would take each term twice
        loops = statement.loops
        below = loops[loops.index(panel.scope) + 1 :] if panel and panel.scope else loops
        swept = [*(loop.var for loop in below), lanes.var]
        spatial = [var for var in swept if var not in statement.reduce_vars and var.extent > 1]
        if panel is None or not is_one_to_one(statement.store.offset, spatial):
            raise LoweringError(f"{block} recomputes elements, so move its reducing loops innermost")
