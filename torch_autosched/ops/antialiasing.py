"""Antialiased resizing, traced as a weighted sum of gathered pixels along each dimension in turn.

The gradient gathers too, so it needs no atomics. With fixed sizes the positions and weights are constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_autosched.ops.rejection import unless_rejected
from torch_autosched.torch_internals import suggest_memory_format

aten = torch.ops.aten
_DIMS = (2, 3)


class _Filter(NamedTuple):
    radius: int  # in pixels of the smaller image
    weight_at: Callable[[Tensor], Tensor]  # a distance below that


def _cubic(distance: Tensor) -> Tensor:
    """Keys's, with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    return torch.where(distance < 1, near, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2)


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    return torch.where(distance == 0, 1, angle.sin() / angle * (angle / 3).sin() / (angle / 3))


# Each with its operator and that of its gradient.
_FILTERS = {
    _Filter(1, lambda distance: 1 - distance): (aten._upsample_bilinear2d_aa, aten._upsample_bilinear2d_aa_backward),
    _Filter(2, _cubic): (aten._upsample_bicubic2d_aa, aten._upsample_bicubic2d_aa_backward),
}
with suppress(AttributeError):  # torch 2.11 lacks it
    _FILTERS[_Filter(3, _lanczos)] = aten._upsample_lanczos2d_aa, aten._upsample_lanczos2d_aa_backward


def antialiasing_decompositions(with_run_time_sizes: bool) -> dict[Any, Callable[..., Any]]:
    """With run-time sizes, each call works the weights out in a dozen small kernels, where PyTorch needs one."""

    def traced(operator: Any, rule: Callable[..., Any], x: Tensor, counts: Sequence[int], *rest: Any) -> Any:
        shape = rest[0] if isinstance(rest[0], Sequence) else x.shape  # a gradient is given its own
        is_fixed = all(isinstance(size, int) for size in (*shape[2:], *counts))
        return unless_rejected(operator, rule, x, counts, *rest) if is_fixed or with_run_time_sizes else NotImplemented

    rules: tuple[Callable[..., Any], ...] = (_resized, _gradient)
    return {
        packet.default: partial(traced, packet.default, partial(rule, kind))
        for kind, packets in _FILTERS.items()
        for packet, rule in zip(packets, rules)
    }


class _Ratio(NamedTuple):
    """So many pixels of the image lie along so many results."""

    pixels: Any
    results: Any


def _ratios(shape: Sequence[int], counts: Sequence[int], align_corners: bool, *factors: float | None) -> list[_Ratio]:
    def ratio(size: int, count: int, factor: float | None) -> _Ratio:
        if align_corners:
            return _Ratio(size - 1, count - 1) if count > 1 else _Ratio(0, 1)
        return _Ratio(1 / factor, 1) if factor and factor > 0 else _Ratio(size, count)

    return list(map(ratio, shape[2:], counts, (*factors, None, None)))


class _Axis:
    """Which of `size` pixels each of `count` results weighs. The numbers are rounded as PyTorch's kernels do."""

    def __init__(self, kind: _Filter, like: Tensor, size: int, count: int, ratio: _Ratio) -> None:
        self._kind, self._size, self._count, self._ratio = kind, size, count, ratio
        self._range = partial(torch.arange, device=like.device)
        number = partial(torch.full, (), dtype=like.dtype, device=like.device)
        self._step = number(ratio.pixels) / number(ratio.results)
        self._stretch = self._step.clamp(min=1)
        self._reach = self._stretch * kind.radius

    def sources(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each result, some pixels, whether each counts, and their weights."""
        pixels, is_inside, weights = self._windows()
        return pixels.clamp(max=self._size - 1), is_inside, weights / _divisor(weights)[:, None]

    def readers(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each pixel, the same of some results."""
        pixels = self._range(self._size)[:, None]
        if self._ratio.pixels == 0:
            results = self._range(self._count).expand(self._size, -1)
        else:
            first = ((pixels + 0.5 - self._reach) / self._step - 0.5).floor().long() - 1
            results = first.clamp(min=0) + self._range(self._most_taps(self._ratio.pixels) + 2)
        is_inside, weights = self._weighed(results, pixels)
        places = results.clamp(max=self._count - 1)
        return places, is_inside & (results < self._count), weights / _divisor(self._windows()[2])[places]

    def _most_taps(self, spacing: Any) -> int:
        return math.floor(2 * self._kind.radius * torch.sym_max(*self._ratio) // spacing) + 2

    def _centre(self, results: Tensor) -> Tensor:
        return (results.to(self._step.dtype) + 0.5) * self._step

    def _edge(self, results: Tensor, side: int) -> Tensor:
        return (self._centre(results) + side * self._reach + 0.5).long().clamp(min=0)

    def _windows(self) -> tuple[Tensor, Tensor, Tensor]:
        results = self._range(self._count)[:, None]
        pixels = self._edge(results, -1) + self._range(self._most_taps(self._ratio.results))
        return pixels, *self._weighed(results, pixels)

    def _weighed(self, results: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        is_inside = (pixels >= self._edge(results, -1)) & (pixels < self._edge(results, 1)) & (pixels < self._size)
        distance = ((pixels.to(self._step.dtype) - self._centre(results) + 0.5) / self._stretch).abs()
        return is_inside, torch.where(is_inside & (distance < self._kind.radius), self._kind.weight_at(distance), 0)


def _divisor(weights: Tensor) -> Tensor:
    total = weights.sum(1)
    return torch.where(total == 0, 1, total)


def _weighted_sum(x: Tensor, dim: int, places: Tensor, is_inside: Tensor, weights: Tensor) -> Tensor:
    """A pixel outside the window is left out, and not just given no weight, as it may be infinite."""
    along = (..., *[None] * (x.dim() - 1 - dim))
    terms = aten.index.Tensor(x, [*[None] * dim, places]) * weights[along]
    return torch.where(is_inside[along], terms, 0).sum(dim + 1)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _is_traced(ratios: Sequence[_Ratio], spacings: Sequence[Any], shape: Sequence[int], counts: Sequence[int]) -> bool:
    """Not if a window would shrink as a run-time size grows, since a kernel is laid out for the top of its range.

    Nor with a factor that is too near 1 to change a size: PyTorch's kernels disagree on whether it moves the pixels.
    """
    is_idle = (size == count and ratio.pixels != ratio.results for ratio, size, count in zip(ratios, shape[2:], counts))
    return all(isinstance(spacing, int | float) for spacing in spacings) and not any(is_idle)


def _resized(kind: _Filter, x: Tensor, counts: Sequence[int], *settings: Any) -> Any:
    ratios, result = _ratios(x.shape, counts, *settings), _widened(x)
    if not x.is_floating_point() or not _is_traced(ratios, [ratio.results for ratio in ratios], x.shape, counts):
        return NotImplemented  # bytes are resized in fixed point
    if x.is_cpu and counts[1] == 1:  # PyTorch's kernel gives one column other values than it gives one row
        return NotImplemented
    for dim, count, ratio in reversed(list(zip(_DIMS, counts, ratios))):
        if count != x.shape[dim]:
            result = _weighted_sum(result, dim, *_Axis(kind, result, x.shape[dim], count, ratio).sources())
    return result.to(x.dtype).clone(memory_format=suggest_memory_format(x))


def _gradient(kind: _Filter, grad: Tensor, counts: Sequence[int], shape: Sequence[int], *settings: Any) -> Any:
    ratios, result = _ratios(shape, counts, *settings), _widened(grad)
    if not _is_traced(ratios, [ratio.pixels for ratio in ratios], shape, counts):
        return NotImplemented
    for dim, count, ratio in zip(_DIMS, counts, ratios):
        result = _weighted_sum(result, dim, *_Axis(kind, result, shape[dim], count, ratio).readers())
    return result.to(grad.dtype).contiguous()
