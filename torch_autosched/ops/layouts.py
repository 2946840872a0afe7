"""Operators whose kernels lay out their results otherwise than their fake versions say.

A generated kernel goes by the fake version, so these are traced in a form for which the two agree. The copies fuse.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torch_autosched.torch_internals import elementwise_dimension_order, suggest_memory_format

aten = torch.ops.aten
Rule = Callable[..., Any]  # a decomposition


def with_eagers_layouts(table: dict[Any, Rule]) -> dict[Any, Rule]:
    batch_norms = [
        aten._native_batch_norm_legit_no_training.default,
        aten._native_batch_norm_legit_functional.default,
        aten._native_batch_norm_legit.no_stats,
    ]
    mended = {operator: _batch_norm(operator, table.get(operator)) for operator in batch_norms}
    mended |= {aten.native_group_norm.default: _group_norm, aten.floor_divide.default: _floor_divide}
    return table | mended | {aten.roll.default: _roll}


def _batch_norm(operator: Any, rule: Rule | None) -> Rule:
    """On the CPU the result is contiguous, unless the input is exactly channels-last."""

    def batch_norm(x: Tensor, *rest: Any) -> Any:
        if x.is_cpu and not x.is_contiguous(memory_format=suggest_memory_format(x)):
            return (rule or operator)(x.contiguous(), *rest)
        return rule(x, *rest) if rule else NotImplemented

    return batch_norm


def _group_norm(x: Tensor, *rest: Any) -> Any:
    """On the CPU it keeps a channels-last layout."""
    layout = suggest_memory_format(x)
    if not x.is_cpu or layout is torch.contiguous_format or x.is_contiguous():
        return NotImplemented
    result, *statistics = aten.native_group_norm.default(x.contiguous(), *rest)
    return result.contiguous(memory_format=layout), *statistics


def _floor_divide(a: Any, b: Any) -> Any:
    """It follows its operands' layout, as other elementwise operators do."""
    if not all(isinstance(x, Tensor) and x.dim() for x in (a, b)) or all(map(_is_row_major, (a, b))):
        return NotImplemented
    a, b = torch.broadcast_tensors(a, b)
    order = elementwise_dimension_order(a, b)[0]
    a, b = a.permute(order), b.permute(order)
    result = aten.floor_divide.default(a.flatten(), b.flatten()).view(a.shape)
    return result.permute([order.index(dim) for dim in range(len(order))]).clone()


def _is_row_major(x: Tensor) -> bool:
    """Also in its axes of size 1, whose strides mislead the fake version."""
    return all(outer >= size * inner for (_, outer), (size, inner) in pairwise(zip(x.shape, x.stride())))


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """On the CPU it joins two slices along each dimension, which keeps a channels-last layout unless one is empty."""
    layout = suggest_memory_format(x)
    if not dims and len(shifts) == 1:
        return aten.roll.default(x.reshape(-1), shifts, [0]).view(x.shape)
    if not x.is_cpu or layout is torch.contiguous_format or x.is_contiguous() or not dims or not x.numel():
        return NotImplemented
    rolled = aten.roll.default(x.contiguous(), shifts, dims)
    has_empty_slice = any(shift % x.shape[dim] == 0 for shift, dim in zip(shifts, dims))
    return rolled if has_empty_slice else rolled.contiguous(memory_format=layout)


def traced_dimension_order(x: Tensor) -> list[int]:
    """From the outermost in memory, as in the call that is traced. Asking adds no guard."""
    strides = [step if isinstance(step, int) else step.node.hint for step in x.stride()]
    return sorted(range(x.dim()), key=lambda dim: -strides[dim]) if all(strides) else list(range(x.dim()))
