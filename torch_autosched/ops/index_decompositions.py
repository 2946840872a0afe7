"""Scatters and other moves that are traced as the plainer forms that have definitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.ops.rejection import unless_rejected
from torch_autosched.torch_internals import gradient_of_indexing_under_vmap

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_SPARSE_TABLE = 4  # rows for each one that is read. With fewer, wide sums for all of them cost little more.


def index_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {
        aten.index_add.default: _index_add,
        aten.index_put.default: _index_put,
        aten._unsafe_index_put.default: _index_put,
        aten.scatter_add.default: _scatter_add,
        aten.scatter_reduce.two: _scatter_reduce,
        aten.index_reduce.default: _index_reduce,
        aten.embedding_dense_backward.default: _embedding_backward,
        aten.repeat.default: _repeat,
    }
    checked = {operator: partial(unless_rejected, operator, rule) for operator, rule in table.items()}
    return checked | {
        gradient_of_indexing_under_vmap(): _zeros_and_scatter,
        aten.select_backward.default: _select_backward,
        aten.slice_backward.default: _slice_backward,
        aten.slice_scatter.default: _slice_scatter,
        aten.select_scatter.default: _select_scatter,
    }


def _zeros_and_scatter(shape: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True) if indices else values.sum()


# A sum in a half type would round after each term, and lose most of a long one.


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    if x.dtype not in _HALVES:
        return NotImplemented
    return aten.index_add.default(x.float(), dim, index, source.float(), alpha=alpha).to(x.dtype)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if x.dtype not in _HALVES:
        return NotImplemented
    return aten.scatter_add.default(x.float(), dim, index, source.float()).to(x.dtype)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    mask = indices[0] if len(indices) == 1 and indices[0] is not None and indices[0].dtype is torch.bool else None
    if mask is not None and values.dim() == 0 and mask.device == values.device == x.device and not accumulate:
        return aten.copy.default(x, torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], values, x))
    if not accumulate or x.dtype not in _HALVES:
        return NotImplemented
    return aten.index_put.default(x.float(), indices, values.float(), True).to(x.dtype)


def _embedding_backward(grad: Tensor, indices: Tensor, count: int, padding_idx: int, by_frequency: bool) -> Any:
    if not by_frequency and grad.dtype not in _HALVES:
        return NotImplemented
    wide = grad.float() if grad.dtype in _HALVES else grad
    if by_frequency:
        uses = wide.new_zeros(count).index_put([indices], wide.new_ones(()), accumulate=True)
        wide = wide / uses[indices].unsqueeze(-1)
    if grad.dtype in _HALVES and statically_known_true(count >= _SPARSE_TABLE * indices.numel()):
        return _summed_by_token(wide, indices, count, padding_idx).to(grad.dtype)
    return aten.embedding_dense_backward.default(wide, indices, count, padding_idx, False).to(grad.dtype)


def _summed_by_token(grad: Tensor, indices: Tensor, count: int, padding_idx: int) -> Tensor:
    """The sums have a row for each token, and not for each of the table's. Equal tokens take the row of any one."""
    tokens = indices.reshape(-1)
    unused, own_rows = tokens.shape[0], torch.arange(tokens.shape[0], device=tokens.device)
    if padding_idx >= 0:
        own_rows = own_rows.masked_fill(tokens == padding_idx, unused)
    row_of = own_rows.new_full([count], unused).index_copy(0, tokens.long(), own_rows)
    sums = aten.embedding_dense_backward.default(grad, row_of[indices], unused + 1, unused, False)
    return sums.index_select(0, row_of)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    if x.dtype in _HALVES:
        wide = _scatter_reduce_in_steps(x.float(), dim, index, source.float(), reduce, include_self)
        return wide.to(x.dtype)
    if (include_self and reduce != "mean") or x.is_complex():
        return NotImplemented
    return _scatter_reduce_in_steps(x, dim, index, source, reduce, include_self)


def _scatter_reduce_in_steps(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if not include_self:
        limits = DType.of(x.dtype).limits
        x = x.scatter(dim, index, {"sum": 0, "mean": 0, "prod": 1, "amax": limits[0], "amin": limits[1]}[reduce])
    if reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, x.new_ones(()).expand(index.shape))
    total, counts = x.scatter_add(dim, index, source), counts.masked_fill(counts == 0, 1)
    return total / counts if x.is_floating_point() else total // counts


def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    if not x.dim() or source.dim() != x.dim():
        return NotImplemented
    positions = index.long().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return x.scatter_reduce(dim, positions, source, reduce, include_self=include_self)


def _repeat(x: Tensor, repeats: Sequence[int]) -> Any:
    """An index can be divided only by a constant, so a run-time size is repeated through an axis of its own."""
    shape = [*[1] * (len(repeats) - x.dim()), *x.shape]
    if all(isinstance(size, int) or statically_known_true(count == 1) for size, count in zip(shape, repeats)):
        return NotImplemented
    apart = x.reshape([n for size in shape for n in (1, size)]).expand(
        [n for pair in zip(repeats, shape) for n in pair]
    )
    return apart.clone(memory_format=torch.contiguous_format).view([a * b for a, b in zip(repeats, shape)])


def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    start = index + sizes[dim] if index < 0 else index
    return aten.slice_backward.default(grad.unsqueeze(dim), sizes, dim, start, start + 1, 1)


# Where a slice starts some way before a run-time end, tracing settles whether that is before the beginning.


def _from_the_beginning(start: int | None, size: int) -> int | None:
    """None if `start` will do as it is."""
    if start is None or (isinstance(start, int) and isinstance(size, int)) or start >= 0:
        return None
    return size + start if size + start > 0 else 0


def _slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    first = _from_the_beginning(start, sizes[dim])
    return NotImplemented if first is None else aten.slice_backward.default(grad, sizes, dim, first, end, step)


def _slice_scatter(x: Tensor, source: Tensor, dim: int = 0, start: int | None = None, *end_and_step: Any) -> Any:
    first = _from_the_beginning(start, x.shape[dim]) if x.dim() else None
    return NotImplemented if first is None else aten.slice_scatter.default(x, source, dim, first, *end_and_step)


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Any:
    first = _from_the_beginning(index, x.shape[dim]) if x.dim() else None
    return NotImplemented if first is None else aten.select_scatter.default(x, source, dim, first)
