"""The steps of attention that a mask leaves no score in, and that a kernel therefore skips."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from torch_autosched.lowering.codegen.bounds import as_guards, common_guards, ends, is_temporary, opens, outside
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, statements_in
from torch_autosched.lowering.ir.expr import Const, Expr, IndexValue, Load, Op, loads, nodes
from torch_autosched.lowering.ir.index import (
    ZERO,
    Guard,
    Index,
    within,
)


def unmasked_guards(kernel: KernelPlan, loop: For) -> list[Guard]:
    """Guards without which all the scores of one step of attention are masked, and so change nothing.

    Each either `ends` or `opens` the loop.
    """
    guards = _of_rolling_update(kernel, loop) or _of_weighted_sums(kernel, loop)
    return [guard for guard in guards if ends(guard, loop.var) or opens(guard, loop.var)]


def _of_weighted_sums(kernel: KernelPlan, loop: For) -> list[Guard]:
    """All that lasts are sums over weights, which are masked exponentials of a product in the same step."""
    statements = list(statements_in(loop.body))
    temporary = [s for s in statements if is_temporary(kernel, s, loop)]
    writer_of = {s.store.buffer: s for s in temporary if len(kernel.writers(s.store.buffer)) == 1}
    lasting = [s for s in statements if s not in temporary]
    if not lasting or not all(s.reducer == "add" and loop.var in s.reduce_vars for s in lasting):
        return []

    def masks(value: Expr, statement: Statement) -> list[Guard]:
        """Without which it is zero."""
        match value:
            case Load(buffer) if buffer in writer_of and not writer_of[buffer].reducer:
                return masks(writer_of[buffer].value, writer_of[buffer])
            case Op("cast" | "abs", (inner,)) | Op("where", (_, Const("0.0"), inner)):
                return masks(inner, statement)
            case Op("mul", (left, right)):
                return masks(left, statement) + masks(right, statement)
            case Op("where", (test, weight, Const("0.0"))) if is_weight(weight):
                return common_guards(loop, [statement], lambda _: as_guards(test) or ())
        return []

    def is_weight(value: Expr) -> bool:
        powers = (node for node in nodes(value) if isinstance(node, Op) and node.name in ("exp", "exp2"))
        sources = (writer_of.get(load.buffer) for power in powers for load in loads(power))
        return any(source and source.reducer for source in sources)

    first, *others = (masks(s.value, s) for s in lasting)
    return [guard for guard in dict.fromkeys(first) if all(guard in other for other in others)]


def _of_rolling_update(kernel: KernelPlan, loop: For) -> list[Guard]:
    if masked := _masked_scores(kernel, loop):
        return [g for g in common_guards(loop, [masked[0]], lambda _: as_guards(masked[1]) or ()) if ends(g, loop.var)]
    return []


class KeyRange(NamedTuple):
    """Only the iterations that meet the columns `start` to `stop` matter. Each takes `step` of them, from `first`."""

    start: Load
    stop: Load
    first: Index
    step: int


def unmasked_range(kernel: KernelPlan, loop: For) -> KeyRange | None:
    """For the loop of a rolling update, where two inputs bound the scores that are not -inf."""
    if not (masked := _masked_scores(kernel, loop)):
        return None
    match masked[1]:
        case Op("and", (Op("le", (Load() as start, IndexValue(column) as key)), Op("lt", (again, Load() as stop)))):
            fixed, step = outside(loop, masked[0]) - {loop.var}, column.stride(loop.var)
            first = column.substitute(dict.fromkeys(column.vars - fixed, ZERO))
            within_a_step = column.substitute(dict.fromkeys((*fixed, loop.var), ZERO))
            are_inputs = not any(kernel.writers(bound.buffer) for bound in (start, stop))
            if again is key and step and are_inputs and (start.vars | stop.vars) <= fixed:
                is_tiled = column == first + loop.var.index * step + within_a_step and not within(within_a_step, step)
                return KeyRange(start, stop, first, step) if is_tiled else None
    return None


def _masked_scores(kernel: KernelPlan, loop: For) -> tuple[Statement, Expr] | None:
    """The statement that gives the terms of a rolling maximum, and the test without which they are -inf."""
    statements = list(statements_in(loop.body))
    rescaled = {s.store.buffer for s in statements if s.block.role == "rescale"}
    lasting = [s for s in statements if s.store.buffer not in rescaled and not is_temporary(kernel, s, loop)]
    if not rescaled or len(lasting) != 1 or lasting[0].reducer not in ("max", "maxnum"):
        return None
    sources: Sequence[Statement] = lasting
    if isinstance(term := lasting[0].value, Load):
        sources = [s for s in kernel.writers(term.buffer) if s in statements and not s.reducer]
    match [source.value for source in sources]:
        case [Op("where", (test, _, Const() as fill))] if fill.value == -inf and loop.var in lasting[0].reduce_vars:
            return sources[0], test
    return None
