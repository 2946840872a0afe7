"""The few largest or smallest elements of each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, const
from torch_autosched.lowering.ir.index import Index, largest, less_than
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import not_equal, position, where
from torch_autosched.ops.reductions import Rows, is_extreme

aten = torch.ops.aten
_MOST_CHOSEN = 8  # each takes two passes over the row


@define_op(aten.topk.default)
def topk(op: OpBuilder, x: Operand, k: int, dim: int = -1, takes_largest: bool = True, is_sorted: bool = True) -> None:
    """In each round, the best of what is left, and then the first position that holds it. NaN is the largest value."""
    if not x.shape or not isinstance(k, int) or k > _MOST_CHOSEN:
        raise DefinitionError(f"it is defined for at most {_MOST_CHOSEN} elements of a row")
    op.needs_in_memory(x)  # a value that is computed twice may be rounded in two ways
    rows, length = Rows(x.shape, [dim]), largest(x.shape[dim])
    worst, wide = x.dtype.limits[not takes_largest], x.dtype.arithmetic
    puts_nan_last = x.dtype.is_float and not takes_largest

    def key(at: Sequence[Index]) -> Expr:
        return where(not_equal(x[at], x[at]), worst, x[at]) if puts_nan_last else x[at].to(wide)

    def if_left(taken: Sequence[Operand], at: Sequence[Index], value: Expr, otherwise: float) -> Expr:
        tests = [not_equal(_position_in(ranks[rows.of(at)], length), position(at[dim])) for ranks in taken]
        return where(reduce(and_, tests), value, otherwise) if tests else value

    def candidate(taken: Sequence[Operand], *at: Index) -> Expr:
        return if_left(taken, at, key(at), worst)

    def rank(taken: Sequence[Operand], best: Operand, *at: Index) -> Expr:
        own = (
            position(at[dim]) + not_equal(x[at], x[at]).to(DType.int64) * length if puts_nan_last else position(at[dim])
        )
        return if_left(taken, at, where(is_extreme(key(at), best[rows.of(at)]), own, 2 * length), 2 * length)

    values, ranks = list[Operand](), list[Operand]()
    for _ in range(k):
        term, reducer = rows.term(partial(candidate, (*ranks,))), "max" if takes_largest else "min"
        values.append(op.stage("value", rows.shape, term, over=rows.over, reducer=reducer))
        term = rows.term(partial(rank, (*ranks,), values[-1]))
        ranks.append(op.stage("rank", rows.shape, term, over=rows.over, reducer="min"))

    def by_round(element: Callable[[int, Sequence[Index]], Expr], *at: Index) -> Expr:
        found = element(k - 1, rows.of(at))
        for number in reversed(range(k - 1)):
            found = guarded(less_than(at[dim], number + 1), element(number, rows.of(at)), found)
        return found

    def value(number: int, row: Sequence[Index]) -> Expr:
        best = values[number][row]
        return where(ranks[number][row] < length, best, const(torch.nan, wide)) if puts_nan_last else best

    op.result(partial(by_round, value))
    op.result(partial(by_round, lambda number, row: _position_in(ranks[number][row], length)), suffix="indices")


def _position_in(rank: Expr, length: int) -> Expr:
    """A rank is a position, plus the row's length for a NaN that comes last."""
    return where(rank < length, rank, rank - length)
