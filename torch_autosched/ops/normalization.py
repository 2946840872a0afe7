"""Softmax and layer norm: chains of reductions along a row."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_autosched.lowering.ir.expr import Expr, apply
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.reductions import Rows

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
    total = op.stage("sum", rows.shape, rows.term(lambda *at: x[at]), over=rows.over)
    mean = op.stage("mean", rows.shape, lambda *row: total[row] / rows.length)

    def centred(*at: Index) -> Expr:
        return x[at] - mean[rows.of(at)]

    # Two passes: the mean of squares minus the squared mean cancels when the mean is large.
    squares = op.stage("squares", rows.shape, rows.term(lambda *at: centred(*at) * centred(*at)), over=rows.over)
    rstd = op.stage("rstd", rows.shape, lambda *row: 1 / apply("sqrt", squares[row] / rows.length + eps))

    def normalised(*at: Index) -> Expr:
        value = centred(*at) * rstd[rows.of(at)]
        value = value if weight is None else value * weight.broadcast(at).to(value.dtype)
        return value if bias is None else value + bias.broadcast(at).to(value.dtype)

    op.result(normalised)
    op.result(lambda *row: mean[row], suffix="saved_mean")
    op.result(lambda *row: rstd[row], suffix="saved_rstd")
