"""Scaled dot-product attention, in each of the forms that PyTorch traces."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.conditions import below
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, exp, exp2, log, where

aten = torch.ops.aten


@define_op(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _for_cpu(
    op: OpBuilder,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> None:
    logsumexp = attention(op, query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    op.result(logsumexp, suffix="logsumexp")


# On a GPU the other results are laid out for one library's backward kernel, so training keeps that library.
@define_op(aten._scaled_dot_product_flash_attention.default)
def _flash(op: OpBuilder, query: Operand, key: Operand, value: Operand, *rest: Any, **named: Any) -> None:
    if query.shape[2] != key.shape[2] and rest[1:2] == (True,):
        raise DefinitionError("this operator aligns its causal mask with the last key")
    attention(op, query, key, value, None, *rest[:2], **named)


@define_op(aten._scaled_dot_product_efficient_attention.default, aten._scaled_dot_product_cudnn_attention.default)
def _with_bias(op: OpBuilder, query: Operand, key: Operand, value: Operand, *rest: Any, **named: Any) -> None:
    attention(op, query, key, value, rest[0], *rest[2:4], **named)


def attention(
    op: OpBuilder,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Callable[..., Expr]:
    """Defines the first result. Returns the logarithm of a row's sum of exponentials, by its indices."""
    *rows, depth = query.shape
    keys, group = key.shape[2], query.shape[1] // key.shape[1]
    # In base 2 the exponential saves a multiplication. A mask may hold the lowest float, which would overflow.
    power, unit = (exp2, math.log(2)) if attn_mask is None else (exp, 1.0)
    if dropout_p:
        raise DefinitionError("attention with dropout has no definition")

    def score(b: Index, h: Index, i: Index, j: Index) -> Expr:
        scaled = products[b, h, i, j] * ((depth**-0.5 if scale is None else scale) / unit)
        if attn_mask is not None:
            scaled += attn_mask.broadcast((b, h, i, j)).to(scaled.dtype)
        return where(below(j - i, 1), scaled, -math.inf) if is_causal else scaled

    square = (*rows, keys)
    products = op.stage("qk", square, lambda b, h, i, j, k: query[b, h, i, k] * key[b, h // group, j, k], over=[depth])
    scores = op.stage("scores", square, score)
    peak = op.stage("max", rows, lambda *at: scores[at], over=[keys], reducer="maxnum")
    # A row whose keys are all masked gives zeros, where a softmax would give NaN.
    shift = op.stage("shift", rows, lambda *row: where(equal(peak[row], -math.inf), 0, peak[row]))
    weights = op.stage("exp", square, lambda *at: power(scores[at] - shift[at[:3]]))
    total = op.stage("sum", rows, lambda *at: weights[at], over=[keys])
    divisor = op.stage("divisor", rows, lambda *row: where(equal(total[row], 0), 1, total[row]))
    mixed = op.stage(
        "pv",
        op.shape,
        lambda b, h, i, j, k: weights[b, h, i, k].to(value.dtype) * value[b, h // group, k, j],
        over=[keys],
    )
    reciprocal = op.stage("reciprocal", rows, lambda *row: 1 / divisor[row])
    op.result(lambda *at: mixed[at] * reciprocal[at[:3]])
    return lambda *row: shift[row] * unit + log(divisor[row])
