"""`flex_attention`, spelt out as two products and a softmax. Fusion makes one kernel of those and of its functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_autosched.capture.substitutes.calls import Substitute, example, in_order, is_plain
from torch_autosched.capture.tracing import Tracing
from torch_autosched.graph.sizes import hint
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.ops.layouts import traced_dimension_order
from torch_autosched.own_operators.key_ranges import within_ranges
from torch_autosched.torch_internals import indexing_under_vmap

PANEL_SCORES = 1 << 22  # so few are not worth more launches
FEWEST_PANEL_ROWS = 512  # each panel adds its own steps to the graph, and reads all keys and values


def for_flex_attention(node: Node, tracing: Tracing) -> Substitute | None:
    arguments: Any = node.args
    *tensors, change_score, block_mask, scale, _, score_buffers, mask_buffers = arguments
    if not all(is_plain(tensor, [4]) for tensor in tensors):
        return None
    result, functions = example(node)[0], ((change_score, score_buffers), (block_mask[-1], mask_buffers))
    # Between the two lengths and the two block sizes, it lists the keys' blocks first: those partly and wholly seen.
    blocks = (block_mask[2:6], block_mask[-3:-1]) if _has_ranges(block_mask, example(tensors[0])) else None
    panels = _panels(result, example(tensors[1])) if result.requires_grad else 1
    settings = scale, result.dtype, traced_dimension_order(result), panels
    return Substitute(_attend, (*tensors, *functions, blocks, *settings), "flex_in_panels" if panels > 1 else None)


def _panels(result: Tensor, key: Tensor) -> int:
    """The backward pass works the scores out again for one panel of queries at a time, and so none are saved."""
    batch, heads, rows, keys = map(hint, (*result.shape[:3], key.shape[2]))
    return ceil_div(rows, max(FEWEST_PANEL_ROWS, PANEL_SCORES // (batch * heads * keys)))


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


class _WithGradientsOf(torch.autograd.Function):
    """The first tensor, with the gradients of the second, which equals it and so is never computed going forward."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, twin: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return None, grad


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
    panels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and highest score, both in base 2."""
    batch, heads, wide = *query.shape[:2], torch.promote_types(dtype, torch.float32)
    ranges, block = (_ranges(blocks[0], blocks[1][1]), blocks[1][0]) if blocks else ((), 1)
    key, value = (x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value))
    query, key = query.to(dtype).to(wide), key.to(dtype).to(wide)

    def of_rows(rows: Tensor, first: int, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = rows @ key.mT * scale
        # Each step of the functions gets the scores' own shape. It is then done tile by tile, and never stored.
        counts = [torch.arange(size, device=scores.device) for size in scores.shape]
        if not statically_known_true(first == 0):
            counts[2] = counts[2] + first
        places = torch.meshgrid(*counts, indexing="ij")
        with indexing_under_vmap():
            scores = torch.where(_everywhere(mask, *places), _everywhere(score, scores, *places).to(wide), -math.inf)
        if ranges:
            scores = _WithinRanges.apply(scores, *(bounds[:, :, first // block :] for bounds in ranges), block)
        output = torch.ops.aten._safe_softmax(scores, -1).to(dtype) @ value.to(dtype)
        return output, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)

    with torch.set_grad_enabled(torch.is_grad_enabled() and panels == 1):
        output, log_total, peak = of_rows(query, 0, value)
    if panels > 1:
        heights = _panel_heights(query.shape[2], panels, block)
        value = value.to(wide)  # in which the panels' gradients add up
        firsts = accumulate(heights, initial=0)
        outputs, log_totals, _ = zip(*(of_rows(*panel, value) for panel in zip(query.split(heights, 2), firsts)))
        output = _WithGradientsOf.apply(output, torch.cat(outputs, 2))
        log_total = _WithGradientsOf.apply(log_total, torch.cat(log_totals, 2))
    return in_order(output, order), log_total, peak


def _panel_heights(rows: int, panels: int, block: int) -> list[int]:
    """Whole blocks of the mask. With a run-time size, none shrinks as that grows."""
    if not isinstance(rows, int):
        return [(rows + number) // panels for number in range(panels)]
    height = ceil_div(ceil_div(rows, panels), block) * block
    return [min(height, rows - first) for first in range(0, rows, height)]


def _everywhere(closure: tuple[Callable[..., Tensor], Any], *tensors: Tensor) -> Tensor:
    function, buffers = closure

    def of_elements(*elements: Tensor) -> Tensor:
        return function(*elements, *buffers)

    return torch.vmap(torch.vmap(torch.vmap(torch.vmap(of_elements))))(*tensors)
