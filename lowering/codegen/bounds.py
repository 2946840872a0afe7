"""Which iterations of a loop matter, and in which of them its guards are sure to hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement
from torch_autosched.lowering.ir.expr import Const, Expr, IndexValue, Op
from torch_autosched.lowering.ir.index import (
    ZERO,
    Guard,
    Index,
    Size,
    Var,
    as_index,
    less_than,
    substitute_guards,
)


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


def opens(guard: Guard, var: Var) -> bool:
    """Whether the guard, once it holds, holds for all larger values of `var`."""
    return (guard.index.stride(var) or 0) < 0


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
