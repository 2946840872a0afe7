"""A mask that leaves each block of queries one range of keys. A kernel's loop over the keys takes only that range."""

import math

import torch
from torch import Tensor

from torch_autosched.own_operators.library import register


def _within_ranges(scores: Tensor, starts: Tensor, stops: Tensor, block: int) -> Tensor:
    """`starts` and `stops` have an element for each `block` of rows, and are broadcast over batches and heads."""
    rows, keys = (torch.arange(size, device=scores.device) for size in scores.shape[2:])
    start, stop = (bounds[:, :, rows // block, None] for bounds in (starts, stops))
    return scores.masked_fill((keys < start) | (keys >= stop), -math.inf).contiguous()


within_ranges = register(
    "within_ranges(Tensor scores, Tensor starts, Tensor stops, int block) -> Tensor",
    _within_ranges,
    lambda scores, *ranges: scores.new_empty(scores.shape),
)
