"""Softmax and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr, apply
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, where
from torch_autosched.ops.reductions import Rows, mean_and_squares

aten = torch.ops.aten


def _exponentials(op: OpBuilder, x: Operand, rows: Rows) -> tuple[Operand, Operand, Operand]:
    """Each row's peak, `exp(x - peak)`, and each row's sum of that."""
    # The peak may skip NaN, which reaches the whole row through the sum.
    peak = op.stage("max", rows.shape, rows.term(lambda *at: x[at]), over=rows.over, reducer="maxnum")
    weights = op.stage("exp", x.shape, lambda *at: apply("exp", x[at] - peak[rows.of(at)]))
    return peak, weights, op.stage("sum", rows.shape, rows.term(lambda *at: weights[at]), over=rows.over)


@define_op(aten._softmax.default)
def softmax(op: OpBuilder, x: Operand, dim: int, half_to_float: Any) -> None:
    rows = Rows(x.shape, [dim])
    _, weights, total = _exponentials(op, x, rows)
    scale = op.stage("scale", rows.shape, lambda *row: 1 / total[row])
    op.result(lambda *at: weights[at] * scale[rows.of(at)])


@define_op(aten._safe_softmax.default)
def safe_softmax(op: OpBuilder, x: Operand, dim: int, dtype: Any = None) -> None:
    """A row that is all -inf gives zeros."""
    if op.dtype is not x.dtype:
        raise DefinitionError("it converts its input")
    rows = Rows(x.shape, [dim])
    peak = op.stage("max", rows.shape, rows.term(lambda *at: x[at]), over=rows.over, reducer="maxnum")
    shift = op.stage("shift", rows.shape, lambda *row: where(equal(peak[row], -math.inf), 0, peak[row]))
    weights = op.stage("exp", x.shape, lambda *at: apply("exp", x[at] - shift[rows.of(at)]))
    total = op.stage("sum", rows.shape, rows.term(lambda *at: weights[at]), over=rows.over)
    divisor = op.stage("divisor", rows.shape, lambda *row: where(equal(total[row], 0), 1, total[row]))
    scale = op.stage("scale", rows.shape, lambda *row: 1 / divisor[row])
    op.result(lambda *at: weights[at] * scale[rows.of(at)])


@define_op(aten._log_softmax.default)
def log_softmax(op: OpBuilder, x: Operand, dim: int, half_to_float: Any) -> None:
    rows = Rows(x.shape, [dim])
    peak, _, total = _exponentials(op, x, rows)
    shift = op.stage("log", rows.shape, lambda *row: apply("log", total[row]))
    op.result(lambda *at: x[at] - peak[rows.of(at)] - shift[rows.of(at)])


@define_op(aten.native_layer_norm.default)
def layer_norm(
    op: OpBuilder, x: Operand, shape: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float
) -> None:
    rows = Rows(x.shape, range(-len(shape), 0))
    mean, squares = mean_and_squares(op, x, rows)
    rstd = op.stage("rstd", rows.shape, lambda *row: 1 / apply("sqrt", rows.mean(squares[row]) + eps))

    def normalised(*at: Index) -> Expr:
        value = (x[at] - mean[rows.of(at)]) * rstd[rows.of(at)]
        value = value if weight is None else value * weight.broadcast(at).to(value.dtype)
        return value if bias is None else value + bias.broadcast(at).to(value.dtype)

    op.result(normalised)
    op.result(lambda *row: mean[row], suffix="saved_mean")
    op.result(lambda *row: rstd[row], suffix="saved_rstd")


@define_op(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    op: OpBuilder,
    grad: Operand,
    x: Operand,
    shape: Sequence[int],
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    bias: Operand | None,
    wanted: Sequence[bool],
) -> None:
    rows, wide = Rows(x.shape, range(-len(shape), 0)), x.dtype.arithmetic
    outer, inner = x.shape[: -len(shape)], len(shape)

    def normalised(*at: Index) -> Expr:
        return (x[at] - mean[rows.of(at)].to(wide)) * rstd[rows.of(at)].to(wide)

    def weighted(*at: Index) -> Expr:
        return grad[at].to(wide) if weight is None else grad[at] * weight.broadcast(at).to(wide)

    def of_input(*at: Index) -> Expr:
        drift = rows.mean(total[rows.of(at)]) + normalised(*at) * rows.mean(along[rows.of(at)])
        return (weighted(*at) - drift) * rstd[rows.of(at)].to(wide)

    def down_the_rows(suffix: str, term: Callable[..., Expr]) -> None:
        op.result(lambda *at: term(*at[inner:], *at[:inner]), over=outer, suffix=suffix)

    if wanted[0]:
        total = op.stage("sum", rows.shape, rows.term(weighted), over=rows.over)
        along = op.stage("along", rows.shape, rows.term(lambda *at: weighted(*at) * normalised(*at)), over=rows.over)
        op.result(of_input)
    if wanted[1] and weight is not None:
        down_the_rows("weight", lambda *at: grad[at] * normalised(*at))
    if wanted[2] and bias is not None:
        down_the_rows("bias", lambda *at: grad[at].to(wide))


@define_op(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    op: OpBuilder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand,
    variance: Operand,
    momentum: float,
    eps: float,
) -> None:
    wide = x.dtype.arithmetic

    def factor(c: Index) -> Expr:
        return (1 if weight is None else weight[c].to(wide)) / apply("sqrt", variance[c].to(wide) + eps)

    def normalised(*at: Index) -> Expr:
        value = (x[at] - mean[at[1]].to(wide)) * scale[at[1]]
        return value if bias is None else value + bias[at[1]].to(wide)

    scale = op.stage("scale", mean.shape, factor)
    op.result(normalised)


@define_op(aten.native_group_norm.default)
def group_norm(op: OpBuilder, x: Operand, weight: Operand | None, bias: Operand | None, *sizes_and_eps: Any) -> None:
    batch, channels, _, groups, eps = sizes_and_eps
    size = channels // groups
    shape = (batch, groups, size, *x.shape[2:])
    grouped, rows = (
        op.stage("groups", shape, lambda n, g, c, *at: x[n, g * size + c, *at]),
        Rows(shape, range(2, len(shape))),
    )
    mean, squares = mean_and_squares(op, grouped, rows)
    rstd = op.stage("rstd", rows.shape, lambda *row: 1 / apply("sqrt", rows.mean(squares[row]) + eps))
    rest = [0] * len(rows.dims)

    def normalised(n: Index, c: Index, *at: Index) -> Expr:
        value = (x[n, c, *at] - mean[n, c // size, *rest]) * rstd[n, c // size, *rest]
        value = value if weight is None else value * weight[c].to(value.dtype)
        return value if bias is None else value + bias[c].to(value.dtype)

    op.result(normalised)
    op.result(lambda n, g: mean[n, g, *rest], suffix="saved_mean")
    op.result(lambda n, g: rstd[n, g, *rest], suffix="saved_rstd")
