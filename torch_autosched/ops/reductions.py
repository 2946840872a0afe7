"""Sums, means and extrema over any dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import ZERO, Index
from torch_autosched.ops.definition import OpBuilder, Operand, define_op

aten = torch.ops.aten
Dims = Sequence[int] | None


class Rows:
    """A tensor's shape, seen as rows that run along `dims`: all of them, if none are given."""

    def __init__(self, shape: Sequence[int], dims: Dims) -> None:
        self.rank = len(shape)
        self.dims = sorted({dim % self.rank for dim in dims or range(self.rank)}) if self.rank else []
        self.over = [shape[dim] for dim in self.dims]
        self.length = prod(self.over)
        self.shape = [1 if dim in self.dims else size for dim, size in enumerate(shape)]

    def term(self, element: Callable[..., Expr], keepdim: bool = True) -> Callable[..., Expr]:
        """From a function of an element's indices, the body of its reduction along the rows."""

        def body(*indices: Index) -> Expr:
            spatial_rank = len(indices) - len(self.dims)
            kept, along = iter(indices[:spatial_rank]), iter(indices[spatial_rank:])
            if keepdim:
                return element(*(next(along) if dim in self.dims else index for dim, index in enumerate(kept)))
            return element(*(next(along if dim in self.dims else kept) for dim in range(self.rank)))

        return body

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
    op.result(lambda *at: total[at] / rows.length)


def _extremum(reducer: str) -> Callable[..., None]:
    def definition(op: OpBuilder, x: Operand, dim: Dims = None, keepdim: bool = False) -> None:
        rows = Rows(x.shape, dim)
        op.result(rows.term(lambda *at: x[at], keepdim), over=rows.over, reducer=reducer)

    return definition


define_op(aten.amax.default, aten.max.default)(_extremum("max"))
define_op(aten.amin.default, aten.min.default)(_extremum("min"))
# These also return positions, which are left undefined: the call stays with PyTorch if they are used.
define_op(aten.max.dim)(lambda op, x, dim, keepdim=False: _extremum("max")(op, x, [dim], keepdim))
define_op(aten.min.dim)(lambda op, x, dim, keepdim=False: _extremum("min")(op, x, [dim], keepdim))
