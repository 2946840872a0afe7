"""Scaled dot-product attention, in each of the forms that PyTorch traces."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.attention_scores import Attention
from torch_autosched.ops.conditions import narrow_position
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, log, where
from torch_autosched.own_operators import attention as for_training
from torch_autosched.own_operators.key_ranges import within_ranges

aten = torch.ops.aten
ByRow = Callable[..., Expr]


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
    is_saved = 1 not in op.unread_results
    peak, log_total = _attend(op, Attention(query, key, value, attn_mask, None, dropout_p, is_causal, scale, is_saved))
    op.result(lambda *row: peak(*row) + log_total(*row), suffix="logsumexp")


# On a GPU the other results are laid out for one library's backward kernel, so they have no definition.
@define_op(aten._scaled_dot_product_flash_attention.default)
def _flash(
    op: OpBuilder,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> None:
    if query.shape[2] != key.shape[2] and is_causal:
        raise DefinitionError("this operator aligns its causal mask with the last key")
    _attend(op, Attention(query, key, value, None, None, dropout_p, is_causal, scale))


@define_op(aten._scaled_dot_product_efficient_attention.default, aten._scaled_dot_product_cudnn_attention.default)
def _with_bias(
    op: OpBuilder,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_bias: Operand | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> None:
    _attend(op, Attention(query, key, value, attn_bias, None, dropout_p, is_causal, scale))


@define_op(for_training.forward)
def _for_training(op: OpBuilder, *arguments: Any) -> None:
    peak, log_total = _attend(op, Attention(*arguments))
    op.result(peak, suffix="peak")
    op.result(log_total, suffix="log_total")


@define_op(within_ranges)
def _within_ranges(op: OpBuilder, scores: Operand, starts: Operand, stops: Operand, block: int) -> None:
    def masked(b: Index, h: Index, i: Index, j: Index) -> Expr:
        start, stop = (bounds.broadcast((b, h, i // block)) for bounds in (starts, stops))
        return where((start <= narrow_position(j)) & (narrow_position(j) < stop), scores[b, h, i, j], -math.inf)

    for bounds in (starts, stops):
        op.needs_in_memory(bounds)
    op.result(masked)


def _attend(op: OpBuilder, call: Attention) -> tuple[ByRow, ByRow]:
    """Defines the first result. Returns a row's highest score in the call's unit, and the log of its total weight."""
    query, key, value, group = call.query, call.key, call.value, call.group
    *rows, depth = query.shape
    keys = key.shape[2]

    def score(b: Index, h: Index, i: Index, j: Index) -> Expr:
        return call.if_visible((b, h, i, j), call.score(products[b, h, i, j], (b, h, i, j)), -math.inf)

    square = (*rows, keys)
    products = op.stage("qk", square, lambda b, h, i, j, k: query[b, h, i, k] * key[b, h // group, j, k], over=[depth])
    scores = op.stage("scores", square, score)
    peak = op.stage("max", rows, lambda *at: scores[at], over=[keys], reducer="maxnum")
    # A row whose keys are all masked gives zeros, where a softmax would give NaN.
    shift = op.stage("shift", rows, lambda *row: where(equal(peak[row], -math.inf), 0, peak[row]))
    weights = op.stage("exp", square, lambda *at: call.power(scores[at] - shift[at[:3]]))
    total = op.stage("sum", rows, lambda *at: weights[at], over=[keys])
    divisor = op.stage("divisor", rows, lambda *row: where(equal(total[row], 0), 1, total[row]))
    kept = op.stage("kept", square, lambda *at: where(call.is_kept(at), weights[at], 0)) if call.seed else weights
    mixed = op.stage(
        "pv",
        op.shape,
        lambda b, h, i, j, k: kept[b, h, i, k].to(value.dtype) * value[b, h // group, k, j],
        over=[keys],
    )
    reciprocal = op.stage("reciprocal", rows, lambda *row: call.gain / divisor[row])
    op.result(lambda *at: mixed[at] * reciprocal[at[:3]])
    return (lambda *row: shift[row]), (lambda *row: log(divisor[row]))
