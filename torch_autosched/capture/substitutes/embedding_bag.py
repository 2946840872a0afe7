"""Bags of embeddings, as a lookup and a scatter, which fuse and have gradients of their own."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_autosched.capture.substitutes.calls import Substitute, arguments_of, example, is_plain
from torch_autosched.capture.tracing import Tracing

_NAMES = """input weight offsets max_norm norm_type scale_grad_by_freq mode sparse per_sample_weights
    include_last_offset padding_idx"""


def for_embedding_bag(node: Node, tracing: Tracing) -> Substitute | None:
    """The library does all of it in one kernel, so this is only for where the library is not to be used."""
    given = arguments_of(node, _NAMES, mode="mean")
    if tracing.library or given["max_norm"] is not None or given["scale_grad_by_freq"] or given["sparse"]:
        return None
    tensors = [given[name] for name in ("input", "weight", "offsets", "per_sample_weights")]
    if not all(tensor is None or is_plain(tensor) for tensor in (node, *tensors)):
        return None
    if isinstance(padding := given["padding_idx"], Node) or not example(given["weight"]).is_floating_point():
        return None
    return Substitute(_bags, (*tensors, given["mode"], bool(given["include_last_offset"]), padding))


def _bags(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    mode: str,
    ends_with_the_last: bool,
    padding: int | None,
) -> Tensor:
    if offsets is None:
        count, bag_of = len(ids), torch.arange(len(ids), device=ids.device)[:, None].expand(ids.shape).flatten()
    else:
        starts = ids.new_zeros(len(ids) + 1, dtype=torch.int64).index_add(0, offsets, torch.ones_like(offsets).long())
        count, bag_of = len(offsets) - ends_with_the_last, starts.cumsum(0)[:-1] - 1
    ids = ids.flatten()
    if padding is not None:  # one spare bag takes what belongs to none
        bag_of = bag_of.masked_fill(ids == padding % len(weight), count)
    rows = F.embedding(ids, weight).to(torch.promote_types(weight.dtype, torch.float32))
    if factors is not None:
        rows = rows * factors.reshape(-1, 1)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    bags = _largest(empty, bag_of, rows) if mode == "max" else empty.index_add(0, bag_of, rows)
    if mode == "mean":
        if weight.is_cpu:  # there eager stores the sum before it divides, so that a half type can overflow
            bags = bags.to(weight.dtype).to(rows.dtype)
        bags = bags / bag_of.new_zeros(count + 1).index_add(0, bag_of, torch.ones_like(bag_of)).clamp(min=1)[:, None]
    return bags[:count].to(weight.dtype, copy=True)


def _largest(empty: Tensor, bag_of: Tensor, rows: Tensor) -> Tensor:
    """Of equal elements the first gets all the gradient, as in PyTorch."""
    places, values = bag_of[:, None].expand(rows.shape), rows.detach()
    peaks = torch.full_like(empty, -torch.inf).scatter_reduce(0, places, values, "amax")
    numbers = torch.arange(len(rows), device=rows.device)[:, None]
    candidates = torch.where(values < peaks[bag_of], len(rows), numbers)
    first = torch.full_like(empty, len(rows), dtype=torch.int64).scatter_reduce(0, places, candidates, "amin")
    is_empty = first == len(rows)
    return rows.gather(0, first.masked_fill(is_empty, 0)).masked_fill(is_empty, 0)
