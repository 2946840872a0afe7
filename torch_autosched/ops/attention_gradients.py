"""Attention's backward pass, as two chains of products that each work out the weights again.

In one a panel of queries sums over the keys, and in the other a panel of keys sums over the queries. So neither stores
a square, and no two panels add into one place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.attention_scores import At, Attention
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import where
from torch_autosched.own_operators import attention as for_training

aten = torch.ops.aten


@define_op(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _for_cpu(
    op: OpBuilder,
    grad: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    output: Operand,
    logsumexp: Operand,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> None:
    call = Attention(query, key, value, attn_mask, None, dropout_p, is_causal, scale, has_logsumexp=True)
    _Gradients(op, call, grad, output, None, logsumexp).define()


@define_op(for_training.backward)
def _for_training(op: OpBuilder, grad: Operand, output: Operand, peak: Operand, log_total: Operand, *rest: Any) -> None:
    _Gradients(op, Attention(*rest), grad, output, peak, log_total).define()


class _Gradients:
    """A weight is the power of its score, less its row's `peak` and `log_total`. The second may include the first."""

    def __init__(
        self, op: OpBuilder, call: Attention, grad: Operand, output: Operand, peak: Operand | None, log_total: Operand
    ) -> None:
        self._op, self._call, self._grad, self._peak, self._log_total = op, call, grad, peak, log_total
        *rows, width = grad.shape
        self._along_output = op.stage("delta", rows, lambda *at: grad[at] * output[at], over=[width])

    def define(self) -> None:
        op, call, group = self._op, self._call, self._call.group
        queries, keys = call.query.shape[2], call.key.shape[2]
        of_scores, _ = self._square("q", lambda b, h, i, j: (b, h, i, j), queries, keys)
        of_query = self._product("dq", of_scores, call.key, group)
        op.result(lambda *at: of_query[at] * call.scale, suffix="query")

        of_scores, weights = self._square("k", lambda b, h, j, i: (b, h, i, j), keys, queries)
        of_value, of_key = self._product("dv", weights, self._grad), self._product("dk", of_scores, call.query)
        self._for_each_group("key", of_key, call.scale)
        self._for_each_group("value", of_value, call.gain)

    def _square(self, side: str, pair: Callable[..., At], rows: Any, columns: Any) -> tuple[Operand, Operand]:
        """The scores' gradients, and the weights that dropout keeps. `pair` gives an element's query and key."""
        op, call = self._op, self._call
        shape, dtype = (*call.query.shape[:2], rows, columns), call.value.dtype

        def products(name: str, by_query: Operand, by_key: Operand) -> Operand:
            def term(*at: Index) -> Expr:
                b, h, i, j = pair(*at[:4])
                factors = by_query[b, h, i, at[4]], by_key[b, h // call.group, j, at[4]]
                return factors[0] * factors[1] if i is at[2] else factors[1] * factors[0]

            return op.stage(f"{side}_{name}", shape, term, over=by_query.shape[3:])

        def weight(*at: Index) -> Expr:
            score = call.score(scores[at], pair(*at))
            if self._peak:
                score -= self._peak[pair(*at)[:3]]
            power = call.power(score - _scaled(self._log_total[pair(*at)[:3]], 1 / call.unit))
            # Its sign tells its readers whether it is dropped, so that its random number is drawn only once.
            return call.if_visible(pair(*at), where(call.is_kept(pair(*at)), power, -power) if call.seed else power, 0)

        def unless_dropped(at: At, value: Expr) -> Expr:
            return where(weights[at] < 0, 0, value) if call.seed else value

        def of_score(*at: Index) -> Expr:
            centred = unless_dropped(at, _scaled(of_kept[at], call.gain)) - self._along_output[pair(*at)[:3]]
            return (abs(weights[at]) if call.seed else weights[at]) * centred

        scores, of_kept = products("scores", call.query, call.key), products("dp", self._grad, call.value)
        weights = op.stage(f"{side}_weights", shape, weight)
        of_scores = op.stage(f"{side}_ds", shape, of_score, dtype=dtype)
        kept = op.stage(f"{side}_kept", shape, lambda *at: unless_dropped(at, weights[at]), dtype=dtype)
        return of_scores, kept

    def _product(self, name: str, square: Operand, other: Operand, group: int = 1) -> Operand:
        def term(b: Index, h: Index, i: Index, j: Index, k: Index) -> Expr:
            return square[b, h, i, k] * other[b, h // group, k, j]

        return self._op.stage(name, (*square.shape[:3], other.shape[3]), term, over=square.shape[3:])

    def _for_each_group(self, name: str, by_head: Operand, factor: float) -> None:
        group = self._call.group

        def term(b: Index, h: Index, j: Index, d: Index, member: Index | int = 0) -> Expr:
            return _scaled(by_head[b, h * group + member, j, d], factor)

        if group == 1:
            self._op.result(lambda *at: term(*at), suffix=name)
        else:
            self._op.result(term, over=[group], suffix=name)


def _scaled(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else value * factor
