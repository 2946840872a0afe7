"""Scaled dot-product attention, as PyTorch traces it for CPU tensors."""

import math

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.conditions import below
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, exp, log, where

aten = torch.ops.aten

# A kernel holds whole rows of scores, and the accuracy check holds all of them.
_MOST_KEYS, MOST_SCORES = 2048, 1 << 24


@define_op(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    op: OpBuilder,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> None:
    *rows, depth = query.shape
    keys, group = key.shape[2], query.shape[1] // key.shape[1]
    if dropout_p:
        raise DefinitionError("attention with dropout has no definition")
    if keys > _MOST_KEYS or math.prod(rows) * keys > MOST_SCORES:
        raise DefinitionError(f"attention is defined up to {_MOST_KEYS} keys and {MOST_SCORES} scores")

    def score(b: Index, h: Index, i: Index, j: Index) -> Expr:
        scaled = products[b, h, i, j] * (depth**-0.5 if scale is None else scale)
        if attn_mask is not None:
            scaled += attn_mask.broadcast((b, h, i, j)).to(scaled.dtype)
        return where(below(j - i, 1), scaled, -math.inf) if is_causal else scaled

    square = (*rows, keys)
    products = op.stage("qk", square, lambda b, h, i, j, k: query[b, h, i, k] * key[b, h // group, j, k], over=[depth])
    scores = op.stage("scores", square, score)
    peak = op.stage("max", rows, lambda *at: scores[at], over=[keys], reducer="maxnum")
    # A row whose keys are all masked gives zeros, where a softmax would give NaN.
    shift = op.stage("shift", rows, lambda *row: where(equal(peak[row], -math.inf), 0, peak[row]))
    weights = op.stage("exp", square, lambda *at: exp(scores[at] - shift[at[:3]]))
    total = op.stage("sum", rows, lambda *at: weights[at], over=[keys])
    divisor = op.stage("divisor", rows, lambda *row: where(equal(total[row], 0), 1, total[row]))
    mixed = op.stage(
        "pv", op.shape, lambda b, h, i, j, k: weights[b, h, i, k] * value[b, h // group, k, j], over=[keys]
    )
    op.result(lambda *at: mixed[at] / divisor[at[:3]])
    op.result(lambda *row: shift[row] + log(divisor[row]), suffix="logsumexp")
