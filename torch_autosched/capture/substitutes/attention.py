"""Attention with a dropout of our own, or with a backward pass of our own on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_autosched.capture.substitutes.calls import Substitute, arguments_of, example, in_order, is_plain
from torch_autosched.capture.tracing import Tracing
from torch_autosched.ops.layouts import traced_dimension_order
from torch_autosched.own_operators import attention
from torch_autosched.own_operators.random_numbers import new_seed
from torch_autosched.torch_internals import without_autocast

_HEADS_SIDE_BY_SIDE = [0, 2, 1, 3]


def for_attention(node: Node, tracing: Tracing) -> Substitute | None:
    names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
    *tensors, mask, p, is_causal, scale, _ = arguments_of(node, names, dropout_p=0.0, is_causal=False).values()
    if not all(is_plain(x, [4]) for x in (*tensors, node)) or any(isinstance(x, Node) for x in (p, is_causal, scale)):
        return None
    result, (query, key, value) = example(node), map(example, tensors)
    # A GPU's library has dropout in its kernels, and the CPU's has none. The CPU's gradients have a definition.
    if p:
        is_wanted = not tracing.exact_random and 0 < p < 1 and not (result.is_cuda and tracing.library)
    else:
        is_wanted = result.requires_grad and result.is_cuda and not tracing.library
    if not is_wanted or not (mask is None or (is_plain(mask) and not example(mask).requires_grad and not is_causal)):
        return None
    alike = [(query.shape[0], key.shape[0]), *zip(key.shape[:3], value.shape), (query.shape[1] % key.shape[1], 0)]
    if not all(statically_known_true(ours == theirs) for ours, theirs in alike):
        return None
    order = _HEADS_SIDE_BY_SIDE if _only_joins_heads(node) else traced_dimension_order(result)
    return Substitute(_attend, (*tensors, mask, (float(p), is_causal, scale), result.dtype, order))


def _only_joins_heads(node: Node) -> bool:
    """As `x.transpose(1, 2).contiguous()` does, which then copies nothing."""

    def joins(user: Node) -> bool:
        if user.target == "transpose" and user.args[1:] in ((1, 2), (2, 1)):
            return all(later.target in ("contiguous", "reshape", "size") for later in user.users)
        keeps_shape = user.target == "reshape" and statically_known_true(
            sym_eq(example(user).shape, example(node).shape)
        )
        return user.target == "size" or (keeps_shape and _only_joins_heads(user))

    return all(map(joins, node.users))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Any, dtype: torch.dtype, order: list[int]
) -> Tensor:
    seed = new_seed(query.device) if settings[0] else None
    return in_order(_Attention.apply(query.to(dtype), key.to(dtype), value.to(dtype), mask, seed, settings), order)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.settings = arguments
        results = attention.forward(*tensors, *ctx.settings)
        ctx.save_for_backward(*results, *tensors)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        with without_autocast():
            return *attention.backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None
