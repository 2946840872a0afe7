"""Two neighbouring bfloat16 values as one 32-bit lane, which is how dot instructions take them.

A statement whose innermost vector loop runs over such a pair loses that loop, if it only copies pairs or sums their
products.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch_autosched.lowering.codegen.plan import KernelPlan, Statement
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Expr, Load, Op
from torch_autosched.lowering.ir.index import ZERO, Size, Var

PAIR_PRODUCTS = "pair_products"


@dataclass(frozen=True, kw_only=True)
class Pairs(Buffer):
    """The memory of `halves`, as integers."""

    halves: Buffer


def bfloat16_factors(term: Expr) -> tuple[Load, Load] | None:
    match term:
        case Op("mul", (Op("cast", (Load() as a,)), Op("cast", (Load() as b,))), DType.float32):
            return (a, b) if a.dtype is b.dtype is DType.bfloat16 else None
    return None


def join_pairs(kernel: KernelPlan) -> None:
    for statement in kernel.statements:
        if len(statement.tile) > 1 and statement.tile[-1].extent == 2:
            _join(statement, statement.tile[-1])


def _join(statement: Statement, pair: Var) -> None:
    if any(pair in guard.index.vars for guard in statement.guards + statement.term_guards + statement.skippable):
        return
    if statement.reducer == "add" and pair in statement.reduce_vars and (found := bfloat16_factors(statement.value)):
        if (a := _as_pair(found[0], pair)) and (b := _as_pair(found[1], pair)):
            statement.value, statement.tile = Op(PAIR_PRODUCTS, (a, b), DType.float32), statement.tile[:-1]
    elif not statement.reducer and isinstance(statement.value, Load):
        source, store = _as_pair(statement.value, pair), _as_pair(statement.store, pair)
        if source and store:
            statement.value, statement.store, statement.tile = source, store, statement.tile[:-1]


def _as_pair(load: Load, pair: Var) -> Load | None:
    """None unless the two values are neighbours, at an even offset."""
    buffer, dims = load.buffer, [dim for dim, index in enumerate(load.indices) if pair in index.vars]
    if load.dtype is not DType.bfloat16 or len(dims) != 1 or load.offset.stride(pair) != 1:
        return None
    (dim,), first = dims, load.substitute({pair: ZERO})
    numbers = [buffer.extents[dim], *(step for n, step in enumerate(buffer.steps) if n != dim)]
    if any(isinstance(number, Size) or number % 2 for number in numbers) or first.indices[dim] % 2 is not ZERO:
        return None
    shape = [buffer.shape[dim] // 2 if n == dim else size for n, size in enumerate(buffer.extents)]
    strides = [1 if n == dim else stride // 2 for n, stride in enumerate(buffer.strides)]
    joined = Pairs(**vars(Buffer.of(buffer.name, shape, strides, DType.int32)), halves=buffer)
    return Load(joined, tuple(index // 2 if n == dim else index for n, index in enumerate(first.indices)))
