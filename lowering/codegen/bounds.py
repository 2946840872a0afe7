"""Which iterations of a loop matter, and in which of them its guards are sure to hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf

from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, statements_in
from torch_autosched.lowering.ir.expr import Const, Expr, IndexValue, Load, Op, loads, nodes
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Size, Var, as_index, less_than, substitute_guards


def as_guards(test: Expr) -> tuple[Guard, ...] | None:
    """The guards that a condition amounts to, if it tests nothing but indices."""
    match test:
        case Op("lt", (IndexValue(index), Const() as bound)) if not bound.dtype.is_float:
            return less_than(index, int(bound.value))
        case Op("and", (left, right)) if (a := as_guards(left)) is not None and (b := as_guards(right)) is not None:
            return a + b
    return None


def outside(loop: For, statement: Statement) -> set[Var]:
    """The variables that hold still during one iteration of `loop`."""
    return {around.var for around in statement.loops[: statement.loops.index(loop) + 1]}


def holds_for(quantifier: str, guard: Guard, fixed: Collection[Var]) -> tuple[Guard, ...] | None:
    """The guards on `fixed` under which `guard` holds for "any", or for "all", values of its other variables."""
    strides = {
        var: guard.index.stride(var) for var in guard.index.vars if var not in fixed and not isinstance(var, Size)
    }
    if None in strides.values():
        return None
    ends = {
        var: as_index(var.hi) if ((step or 0) > 0) == (quantifier == "all") else ZERO for var, step in strides.items()
    }
    return substitute_guards([guard], ends)


def ends(guard: Guard, var: Var) -> bool:
    """Whether the guard, once it fails, fails for all larger values of `var`."""
    return (guard.index.stride(var) or 0) > 0


def first_failure(guard: Guard, var: Var) -> tuple[Index, int]:
    """The smallest value of `var` that fails `guard`, as a numerator that may be negative and a divisor."""
    step = guard.index.stride(var)
    assert step and step > 0
    return guard.bound + step - 1 - guard.index.substitute({var: ZERO}), step


def common_guards(
    loop: For, statements: Iterable[Statement], guards_of: Callable[[Statement], Iterable[Guard]]
) -> list[Guard]:
    """Guards without which an iteration of `loop` does nothing for any of the statements."""
    common: list[Guard] | None = None
    for statement in statements:
        fixed = outside(loop, statement)
        weakest = [weaker for guard in guards_of(statement) for weaker in holds_for("any", guard, fixed) or ()]
        common = weakest if common is None else [guard for guard in common if guard in weakest]
    return list(dict.fromkeys(common or ()))


def is_temporary(kernel: KernelPlan, statement: Statement, loop: For) -> bool:
    """Whether only the statements in the same iteration of `loop` see this one's result."""
    buffer = statement.store.buffer
    users = [*kernel.writers(buffer), *(reader for reader, _ in kernel.reads(buffer))]
    return buffer in kernel.private and all(loop in user.loops for user in users)


def unmasked_guards(kernel: KernelPlan, loop: For) -> list[Guard]:
    """Guards without which all the scores of one step of attention are masked, and so change nothing.

    Each either `ends` or `opens` the loop.
    """
    guards = _of_rolling_update(kernel, loop) or _of_weighted_sums(kernel, loop)
    return [guard for guard in guards if ends(guard, loop.var) or opens(guard, loop.var)]


def opens(guard: Guard, var: Var) -> bool:
    """Whether the guard, once it holds, holds for all larger values of `var`."""
    return (guard.index.stride(var) or 0) < 0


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
    """Without which all the terms of its maximum are -inf."""
    statements = list(statements_in(loop.body))
    rescaled = {s.store.buffer for s in statements if s.block.role == "rescale"}
    lasting = [s for s in statements if s.store.buffer not in rescaled and not is_temporary(kernel, s, loop)]
    if not rescaled or len(lasting) != 1 or lasting[0].reducer not in ("max", "maxnum"):
        return []
    sources: Sequence[Statement] = lasting
    if isinstance(term := lasting[0].value, Load):
        sources = [s for s in kernel.writers(term.buffer) if s in statements and not s.reducer]
    match [source.value for source in sources]:
        case [Op("where", (test, _, Const() as fill))] if fill.value == -inf and loop.var in lasting[0].reduce_vars:
            return [g for g in common_guards(loop, sources, lambda _: as_guards(test) or ()) if ends(g, loop.var)]
    return []
