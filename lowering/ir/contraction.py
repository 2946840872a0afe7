"""The one analysis of sums of products.

A *contraction* is a sum whose factors fall into two groups that are both reused: a matrix product, or whatever is
shaped like one. It does not matter how the product is bracketed, or whether it is of integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import mul

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, Op, free_vars
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.program import Compute


@dataclass(frozen=True)
class Contraction:
    """`scale * sum(left * right)`, in which `rows` index only the left, and `columns` only the right."""

    left: Expr
    right: Expr
    scale: Expr | None  # the factors that are the same in every term
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    is_as_written: bool  # otherwise the primitive `regroup` gives it this form


@remembered(1 << 10)
def as_contraction(compute: Compute) -> Contraction | None:
    if compute.reducer != "add" or not compute.reduce_axes:
        return None
    if (pair := operands_of_product(compute.body)) and (found := _with_sides(compute, *pair, None, is_as_written=True)):
        return found
    return _regrouped(compute)


def is_product(compute: Compute) -> bool:
    """Whether it sums a product of two different tensors, of floats or of bytes. Neither need be reused."""
    pair = summed_factors(compute)
    return pair is not None and pair[0] is not pair[1]


def summed_factors(compute: Compute) -> tuple[Expr, Expr] | None:
    """Of a sum of floating-point products, or of 8-bit integers' products in 32 bits."""
    pair = operands_of_product(compute.body) if compute.reducer == "add" else None
    if pair is None or compute.body.dtype.is_float:
        return pair
    are_bytes = all(narrowest(factor).dtype.is_quantised for factor in pair)
    return pair if are_bytes and compute.body.dtype is DType.int32 else None


def reuses_a_factor(compute: Compute) -> bool:
    """Whether, as written, it sums floating-point products of which a factor serves several results."""
    results = {axis for axis in compute.axes if axis.extent > 1}
    pair = written_factors(compute.body) if compute.reducer == "add" else None
    return pair is not None and any(results - free_vars(factor) for factor in pair)


def operands_of_product(term: Expr) -> tuple[Expr, Expr] | None:
    """Of its outermost multiplication."""
    return (term.args[0], term.args[1]) if isinstance(term, Op) and term.name == "mul" else None


def written_factors(term: Expr) -> tuple[Expr, Expr] | None:
    """The same, if it is of floating-point values."""
    return operands_of_product(term) if term.dtype.is_float else None


def flat_factors(term: Expr) -> list[Expr]:
    """All that is multiplied, in the term's type. A cast ends the search, unless it changes no value."""
    if pair := operands_of_product(term):
        return [factor for operand in pair for factor in flat_factors(operand)]
    inside = narrowest(term)
    if inside is not term and not inside.dtype.is_float and _cannot_overflow(inside):
        return [factor.to(term.dtype) for factor in flat_factors(inside)]
    return [term]


def narrowest(value: Expr) -> Expr:
    """The same value, from before the casts that only widened it."""
    while isinstance(value, Op) and value.name == "cast" and _widens(value.args[0].dtype, value.dtype):
        value = value.args[0]
    return value


def _widens(source: DType, target: DType) -> bool:
    if source.is_float or target.is_float:
        return source.only_stores and target is source.arithmetic
    return source is not DType.bool and source.bits < target.bits


def _cannot_overflow(product: Expr) -> bool:
    """Whether it is a product of integers that have together no more bits than its own type."""
    pair = operands_of_product(product)
    return pair is not None and sum(narrowest(f).dtype.bits for f in flat_factors(product)) < product.dtype.bits


def _with_sides(
    compute: Compute, left: Expr, right: Expr, scale: Expr | None, is_as_written: bool
) -> Contraction | None:
    in_left, in_right = free_vars(left), free_vars(right)
    rows = tuple(axis for axis in compute.axes if axis.extent > 1 and axis in in_left - in_right)
    columns = tuple(axis for axis in compute.axes if axis.extent > 1 and axis in in_right - in_left)
    batch = tuple(axis for axis in compute.axes if axis not in rows + columns)
    return Contraction(left, right, scale, batch, rows, columns, is_as_written) if rows and columns else None


def _regrouped(compute: Compute) -> Contraction | None:
    """Look for a row and a column that no factor has both of."""
    factors = flat_factors(compute.body)
    varying = [factor for factor in factors if not free_vars(factor).isdisjoint(compute.reduce_axes)]
    fixed = [factor for factor in factors if factor not in varying]
    results = [axis for axis in compute.axes if axis.extent > 1]
    for row, column in combinations(results, 2):
        left = [factor for factor in varying if row in free_vars(factor)]
        right = [factor for factor in varying if column in free_vars(factor)]
        if not left or not right or set(left) & set(right):
            continue
        on_neither_side = [factor for factor in varying if factor not in left + right]
        for factor in on_neither_side:
            _side_for(factor, left, right, results).append(factor)
        scale = reduce(mul, fixed) if fixed else None
        return _with_sides(compute, reduce(mul, left), reduce(mul, right), scale, is_as_written=False)
    return None


def _side_for(factor: Expr, left: list[Expr], right: list[Expr], results: Sequence[Var]) -> list[Expr]:
    """The one that gains the fewest axes from it, and so loses the least reuse."""

    def gained(side: list[Expr]) -> int:
        return len(free_vars(factor).intersection(results).difference(*map(free_vars, side)))

    return min(left, right, key=gained)
