"""Leave out the masks and selections that a load, or the place in the kernel, makes needless."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from torch_autosched.lowering.codegen.bounds import as_guards, common_guards, ends, holds_for, is_temporary, outside
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, statements_in
from torch_autosched.lowering.ir.expr import Buffer, Const, Expr, Load, Op, loads, nodes
from torch_autosched.lowering.ir.index import Guard


def needed_guards(kernel: KernelPlan, loop: For) -> list[Guard]:
    """Guards without which an iteration of `loop` has no effect."""

    def guards_of(statement: Statement) -> tuple[Guard, ...]:
        return statement.guards + (statement.term_guards if loop.var in statement.reduce_vars else ())

    statements = [
        s for s in statements_in(loop.body) if s.block.role != "rescale" and not is_temporary(kernel, s, loop)
    ]
    return common_guards(loop, statements, guards_of)


def opening_guards(kernel: KernelPlan, loop: For) -> list[Guard]:
    """Those of the needed guards that decide for a whole tile of terms, and never fail again once they hold."""
    of_terms = {guard for statement in statements_in(loop.body) for guard in statement.term_guards}
    strides = {guard: guard.index.stride(loop.var) for guard in needed_guards(kernel, loop) if guard in of_terms}
    return [guard for guard, stride in strides.items() if stride is not None and stride <= 0]


def passing_guards(loop: For) -> dict[Guard, tuple[Guard, ...]]:
    """Each guard under `loop` that holds throughout its first iterations, with the guards that mark those."""
    found = {}
    for statement in statements_in(loop.body):
        value = statement.value
        tests = (
            as_guards(node.args[0]) or () for node in nodes(value) if isinstance(node, Op) and node.name == "where"
        )
        masks = (statement.guards, statement.term_guards, *(load.bounds for load in loads(value)), *tests)
        for guard in (guard for mask in masks for guard in mask if ends(guard, loop.var)):
            marks = holds_for("all", guard, outside(loop, statement))
            # Simplifying a mark may drop the loop's variable, and then it gives no place to cut.
            if marks is not None and all(ends(mark, loop.var) for mark in marks):
                found[guard] = marks
    return found


@contextmanager
def assuming(statements: Sequence[Statement], known: Collection[Guard], written: Collection[Buffer]) -> Iterator[None]:
    """Simplify the statements for as long as the `known` guards hold. `written` buffers may be in registers."""
    saved = [(s.guards, s.term_guards, s.value) for s in statements]
    for s in statements:
        s.guards, s.term_guards = (tuple(g for g in guards if g not in known) for guards in (s.guards, s.term_guards))
        s.value = _simplified(s.value, known, written)
    yield
    for s, before in zip(statements, saved):
        s.guards, s.term_guards, s.value = before


def _simplified(expr: Expr, known: Collection[Guard], written: Collection[Buffer]) -> Expr:
    new: dict[Expr, Expr] = {}
    for node in nodes(expr):
        new[node] = Op(node.name, tuple(new[arg] for arg in node.args), node.dtype) if isinstance(node, Op) else node
        match new[node]:
            case Op("cast", (Op("cast", (half,), wide),), dtype) if half.dtype is dtype and wide is dtype.arithmetic:
                new[node] = half
            case Op("where", (test, value, fill)) if (guards := as_guards(test)) is not None:
                zeroed = _zeroed_by(value, written) if _is_zero(fill) else ()
                if all(guard in known or guard in zeroed for guard in guards):
                    new[node] = value
    return new[expr]


def _zeroed_by(value: Expr, written: Collection[Buffer]) -> tuple[Guard, ...]:
    """A masked load gives zeros. Only a bare one can be copied to shared memory asynchronously."""
    source = _without_casts(value)
    return source.bounds if isinstance(source, Load) and source.buffer not in written else ()


def _is_zero(value: Expr) -> bool:
    source = _without_casts(value)
    return isinstance(source, Const) and source.literal in ("0", "0.0")


def _without_casts(value: Expr) -> Expr:
    while isinstance(value, Op) and value.name == "cast":
        value = value.args[0]
    return value
