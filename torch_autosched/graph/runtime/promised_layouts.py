"""Hold PyTorch's kernels to the layouts that a graph pass counted on.

A pass knows an operator's layout only from its fake version. Given a new layout, a few kernels pass it on although
their fake versions do not, and the caller would then get strides that eager never gives.
"""

from __future__ import annotations

from math import prod

import torch
from torch.fx import Node

from torch_autosched.graph.nodes import IS_RETRACED, first_argument, is_item, shares_memory, value_of
from torch_autosched.graph.sizes import hint


def promised_strides(node: Node) -> tuple[int, ...] | None:
    """For the example's sizes. None unless a pass made the node, and its result is a new, dense tensor."""
    value = value_of(node)
    if not node.meta.get(IS_RETRACED) or not isinstance(value, torch.Tensor) or value.dim() < 2:
        return None
    if value.layout != torch.strided or any(shares_memory(node, source) for source in _sources(node)):
        return None
    shape, strides = tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))
    is_dense = 0 not in shape and 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) == prod(shape)
    return strides if is_dense else None


def _sources(node: Node) -> list[Node]:
    """An item's are those of the operator that it is picked from."""
    return first_argument(node).all_input_nodes if is_item(node) else node.all_input_nodes
