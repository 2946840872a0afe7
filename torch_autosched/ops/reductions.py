"""Sums, means, variances and extrema over any dimensions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import inf, isfinite, isinf, prod
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, IndexValue, Number, apply, const, contiguous_strides
from torch_autosched.lowering.ir.index import ZERO, Extent, Index, Size, weighted_sum
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, maximum, not_equal, position, sqrt, where

aten = torch.ops.aten
Dims = Sequence[int] | None
_MOST_BINS = 256  # of a histogram, each of which looks at every element


class Rows:
    """A tensor's shape, seen as rows that run along `dims`: all of them, if none are given."""

    def __init__(self, shape: Sequence[Extent], dims: Dims) -> None:
        self.rank = len(shape)
        self.dims = sorted({dim % self.rank for dim in dims or range(self.rank)}) if self.rank else []
        self.over = [shape[dim] for dim in self.dims]
        self.shape = [1 if dim in self.dims else size for dim, size in enumerate(shape)]

    def length(self, dtype: DType) -> Expr:
        varying = (position(size.index).to(dtype) for size in self.over if isinstance(size, Size))
        return reduce(operator.mul, varying, const(prod(size for size in self.over if isinstance(size, int)), dtype))

    def mean(self, total: Expr) -> Expr:
        return total / self.length(total.dtype)

    def term(self, element: Callable[..., Expr], keepdim: bool = True) -> Callable[..., Expr]:
        """From a function of an element's indices, the body of its reduction along the rows."""

        def body(*indices: Index) -> Expr:
            spatial_rank = len(indices) - len(self.dims)
            kept, along = iter(indices[:spatial_rank]), iter(indices[spatial_rank:])
            if keepdim:
                return element(*(next(along) if dim in self.dims else index for dim, index in enumerate(kept)))
            return element(*(next(along if dim in self.dims else kept) for dim in range(self.rank)))

        return body

    def kept(self, row: Sequence[Index]) -> list[Index]:
        """From a row's indices without its reduced dimensions, those with them."""
        others = iter(row)
        return [ZERO if dim in self.dims else next(others) for dim in range(self.rank)]

    def of(self, at: Sequence[Index]) -> list[Index]:
        """The row that holds an element."""
        return [ZERO if dim in self.dims else index for dim, index in enumerate(at)]


@define_op(aten.sum.default, aten.sum.dim_IntList)
def sum_(op: OpBuilder, x: Operand, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    rows = Rows(x.shape, dim)
    op.result(rows.term(lambda *at: x[at].to(op.dtype), keepdim), over=rows.over)


@define_op(aten.mean.default, aten.mean.dim)
def mean(op: OpBuilder, x: Operand, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    rows = Rows(x.shape, dim)
    total = op.stage("sum", op.shape, rows.term(lambda *at: x[at].to(op.dtype.arithmetic), keepdim), over=rows.over)
    op.result(lambda *at: rows.mean(total[at]))


@define_op(aten.linalg_vector_norm.default)
def vector_norm(
    op: OpBuilder, x: Operand, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> None:
    rows, wide = Rows(x.shape, dim), op.dtype.arithmetic

    def term(*at: Index) -> Expr:
        value = x[at].to(wide)
        if ord in (0, 2):
            return value * value if ord else not_equal(value, 0).to(wide)
        return abs(value) if ord == 1 or isinf(ord) else abs(value) ** ord

    if ord in (0, 1) or isinf(ord):
        op.result(rows.term(term, keepdim), over=rows.over, reducer={inf: "max", -inf: "min"}.get(ord, "add"))
    elif all(size == 1 for size in rows.over):  # its power might overflow
        op.result(lambda *at: abs(x[at if keepdim else rows.kept(at)].to(wide)))
    else:
        total = op.stage("sum", op.shape, rows.term(term, keepdim), over=rows.over)
        op.result(lambda *at: sqrt(total[at]) if ord == 2 else total[at] ** (1 / ord))


def _extremum(reducer: str) -> Callable[..., None]:
    def definition(op: OpBuilder, x: Operand, dim: Dims = None, keepdim: bool = False) -> None:
        rows = Rows(x.shape, dim)
        op.result(rows.term(lambda *at: x[at], keepdim), over=rows.over, reducer=reducer)

    return definition


def _truth(reducer: str) -> Callable[..., None]:
    def definition(op: OpBuilder, x: Operand, dim: Dims = None, keepdim: bool = False) -> None:
        if dim is not None and not dim:  # unlike a sum, this then reduces nothing
            op.result(lambda *at: x[at].to(DType.bool))
            return
        rows = Rows(x.shape, dim)
        op.result(rows.term(lambda *at: x[at].to(DType.bool).to(DType.int32), keepdim), over=rows.over, reducer=reducer)

    return definition


define_op(aten.amax.default, aten.max.default)(_extremum("max"))
define_op(aten.amin.default, aten.min.default)(_extremum("min"))
define_op(aten.any.default, aten.any.dims)(_truth("max"))
define_op(aten.all.default, aten.all.dims)(_truth("min"))
define_op(aten.any.dim)(lambda op, x, dim, keepdim=False: _truth("max")(op, x, [dim], keepdim))
define_op(aten.all.dim)(lambda op, x, dim, keepdim=False: _truth("min")(op, x, [dim], keepdim))


def is_extreme(value: Expr, extremum: Expr) -> Expr:
    """NaN counts as the most extreme value."""
    return apply("or", equal(value, extremum), not_equal(value, value))


def _position_of_extremum(reducer: str, with_value: bool) -> Callable[..., None]:
    """Two passes: the extremum, then the first position that holds it."""

    def definition(op: OpBuilder, x: Operand, dim: int | None = None, keepdim: bool = False) -> None:
        rows = Rows(x.shape, None if dim is None else [dim])
        rank, term = len(op.shape), rows.term(lambda *at: x[at], keepdim)
        if with_value:
            best = op.result(term, over=rows.over, reducer=reducer)
        else:
            best = op.stage("value", op.shape, term, over=rows.over, reducer=reducer)

        later: Sequence[Any] = rows.over[1:]  # must be fixed

        def candidate(*at: Index) -> Expr:
            flat = weighted_sum(tuple(zip(at[rank:], contiguous_strides((1, *map(operator.index, later))))))
            value = term(*at)
            return where(is_extreme(value, best[at[:rank]].to(value.dtype)), position(flat), rows.length(DType.int64))

        op.result(candidate, over=rows.over, reducer="min")

    return definition


for _name in ("max", "min"):
    define_op(getattr(aten, _name).dim)(_position_of_extremum(_name, with_value=True))
    define_op(getattr(aten, f"arg{_name}").default)(_position_of_extremum(_name, with_value=False))


def mean_and_squares(op: OpBuilder, x: Operand, rows: Rows) -> tuple[Operand, Operand]:
    """Each row's mean, and its sum of squared deviations.

    Two passes: the mean of squares minus the squared mean cancels when the mean is large.
    """
    total = op.stage("sum", rows.shape, rows.term(lambda *at: x[at]), over=rows.over)
    centre = op.stage("mean", rows.shape, lambda *row: rows.mean(total[row]))

    def square(*at: Index) -> Expr:
        deviation = x[at] - centre[rows.of(at)]
        return deviation * deviation

    return centre, op.stage("squares", rows.shape, rows.term(square), over=rows.over)


def _variance(finish: Callable[[Expr], Expr], with_mean: bool) -> Callable[..., None]:
    def definition(
        op: OpBuilder, x: Operand, dim: Dims = None, correction: float | None = None, keepdim: bool = False
    ) -> None:
        rows = Rows(x.shape, dim)
        centre, squares = mean_and_squares(op, x, rows)
        freedom = maximum(rows.length(squares.dtype) - (1 if correction is None else correction), 0)
        op.result(lambda *at: finish(squares[at if keepdim else rows.kept(at)] / freedom))
        if with_mean:
            op.result(lambda *at: centre[at if keepdim else rows.kept(at)], suffix="saved_mean")

    return definition


define_op(aten.var.correction)(_variance(lambda variance: variance, with_mean=False))
define_op(aten.var_mean.correction)(_variance(lambda variance: variance, with_mean=True))
define_op(aten.std.correction)(_variance(sqrt, with_mean=False))
define_op(aten.std_mean.correction)(_variance(sqrt, with_mean=True))


@define_op(aten.histc.default)
def _histc(op: OpBuilder, x: Operand, bins: int = 100, min: Number = 0, max: Number = 0) -> None:
    """Each bin counts its own. A mixture of experts finds the sizes of its groups this way."""
    if not (isfinite(min) and isfinite(max) and min < max) or bins > _MOST_BINS or x.dtype.is_half:
        raise DefinitionError(f"it is defined for at most {_MOST_BINS} bins with given limits, and for no half type")
    if not x.dtype.is_float and (min % 1 or max % 1 or op.device.type == HOST):
        raise DefinitionError("integers need a GPU, and whole limits")
    dtype = x.dtype if x.dtype.is_float else DType.int64
    low, high = const(min, dtype), const(max, dtype)

    def is_in(number: Index, *at: Index) -> Expr:
        value, width = x[at].to(dtype), high - low
        scaled, edge = (value - low) * bins, IndexValue(number, DType.int32).to(dtype)
        scaled, step = (scaled / width, const(1, dtype)) if dtype.is_float else (scaled, width)
        is_below_the_next = (scaled < (edge + 1) * step) | (edge >= bins - 1)
        return ((value >= low) & (value <= high) & (scaled >= edge * step) & is_below_the_next).to(DType.int32)

    counts = op.stage("counts", op.shape, is_in, over=x.shape, reducer="add")
    op.result(lambda number: counts[number])
