"""`flex_attention`, spelt out as two products and a softmax. Fusion makes one kernel of those and of its functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_autosched.capture.substitutes.calls import Substitute, example, in_order, is_plain
from torch_autosched.capture.tracing import Tracing
from torch_autosched.ops.layouts import traced_dimension_order
from torch_autosched.torch_internals import indexing_under_vmap


def for_flex_attention(node: Node, tracing: Tracing) -> Substitute | None:
    arguments: Any = node.args
    *tensors, change_score, block_mask, scale, _, score_buffers, mask_buffers = arguments
    if not all(is_plain(tensor, [4]) for tensor in tensors):
        return None
    result, functions = example(node)[0], ((change_score, score_buffers), (block_mask[-1], mask_buffers))
    return Substitute(_attend, (*tensors, *functions, scale, result.dtype, traced_dimension_order(result)))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, score: Any, mask: Any, scale: float, dtype: torch.dtype, order: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and highest score, both in base 2."""
    batch, heads, wide = *query.shape[:2], torch.promote_types(dtype, torch.float32)
    key, value = (x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value))
    scores = query.to(dtype).to(wide) @ key.to(dtype).to(wide).mT * scale
    # Each step of the functions gets the scores' own shape. It is then done tile by tile, and never stored.
    places = torch.meshgrid(*(torch.arange(size, device=scores.device) for size in scores.shape), indexing="ij")
    with indexing_under_vmap():
        scores = torch.where(_everywhere(mask, *places), _everywhere(score, scores, *places).to(wide), -math.inf)
    output = torch.ops.aten._safe_softmax(scores, -1).to(dtype) @ value.to(dtype)
    return in_order(output, order), scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _everywhere(closure: tuple[Callable[..., Tensor], Any], *tensors: Tensor) -> Tensor:
    function, buffers = closure

    def of_elements(*elements: Tensor) -> Tensor:
        return function(*elements, *buffers)

    return torch.vmap(torch.vmap(torch.vmap(torch.vmap(of_elements))))(*tensors)
