"""`flex_attention`, spelt out as two products and a softmax. Fusion makes one kernel of those and of its functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_autosched.capture.substitutes.calls import Substitute, example, in_order, is_plain
from torch_autosched.capture.tracing import Tracing
from torch_autosched.ops.layouts import traced_dimension_order
from torch_autosched.own_operators.key_ranges import within_ranges
from torch_autosched.torch_internals import indexing_under_vmap


def for_flex_attention(node: Node, tracing: Tracing) -> Substitute | None:
    arguments: Any = node.args
    *tensors, change_score, block_mask, scale, _, score_buffers, mask_buffers = arguments
    if not all(is_plain(tensor, [4]) for tensor in tensors):
        return None
    result, functions = example(node)[0], ((change_score, score_buffers), (block_mask[-1], mask_buffers))
    # Between the two lengths and the two block sizes, it lists the keys' blocks first: those partly and wholly seen.
    blocks = (block_mask[2:6], block_mask[-3:-1]) if _has_ranges(block_mask, example(tensors[0])) else None
    return Substitute(_attend, (*tensors, *functions, blocks, scale, result.dtype, traced_dimension_order(result)))


def _has_ranges(block_mask: Any, query: Tensor) -> bool:
    """Not the one block that stands for no mask, nor a mask that was made for other sizes."""
    if not all(isinstance(size, int) for size in block_mask[-3:-1]) or not is_plain(block_mask[3], [4]):
        return False
    *outer, rows, columns = shape = example(block_mask[3]).shape
    if not all(isinstance(size, int) for size in (*shape, *query.shape[:3])):
        return False
    is_broadcast = all(size in (1, own) for size, own in zip(outer, query.shape))
    return columns > 1 and rows * block_mask[-3] >= query.shape[2] and is_broadcast


def _ranges(lists: Any, width: int) -> tuple[Tensor, Tensor]:
    """For each block of queries, the first key that it may see, and the one after the last."""
    starts, stops = [], []
    for counts, numbers in (pair for pair in (lists[:2], lists[2:]) if pair[0] is not None):
        is_listed = torch.arange(numbers.shape[-1], device=numbers.device) < counts[..., None]
        starts.append(torch.where(is_listed, numbers, numbers.shape[-1]).amin(-1))
        stops.append(torch.where(is_listed, numbers + 1, 0).amax(-1))
    return reduce(torch.minimum, starts).int() * width, reduce(torch.maximum, stops).int() * width


class _WithinRanges(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        return within_ranges(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad, None, None, None  # a softmax gives none to a score of -inf


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: Any,
    mask: Any,
    blocks: Any,
    scale: float,
    dtype: torch.dtype,
    order: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and highest score, both in base 2."""
    batch, heads, wide = *query.shape[:2], torch.promote_types(dtype, torch.float32)
    ranges = blocks and (*_ranges(blocks[0], blocks[1][1]), blocks[1][0])
    key, value = (x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value))
    scores = query.to(dtype).to(wide) @ key.to(dtype).to(wide).mT * scale
    # Each step of the functions gets the scores' own shape. It is then done tile by tile, and never stored.
    places = torch.meshgrid(*(torch.arange(size, device=scores.device) for size in scores.shape), indexing="ij")
    with indexing_under_vmap():
        scores = torch.where(_everywhere(mask, *places), _everywhere(score, scores, *places).to(wide), -math.inf)
    if ranges:
        scores = _WithinRanges.apply(scores, *ranges)
    output = torch.ops.aten._safe_softmax(scores, -1).to(dtype) @ value.to(dtype)
    return in_order(output, order), scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _everywhere(closure: tuple[Callable[..., Tensor], Any], *tensors: Tensor) -> Tensor:
    function, buffers = closure

    def of_elements(*elements: Tensor) -> Tensor:
        return function(*elements, *buffers)

    return torch.vmap(torch.vmap(torch.vmap(torch.vmap(of_elements))))(*tensors)
