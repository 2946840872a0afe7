"""Whether two results of a hand-written kernel differ by more than the order of their sums explains."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_COARSEST = _TOLERANCES[torch.bfloat16]
# A product may round its factors to tf32.
_IN_SOURCE = {r"\bbfloat16|\bfloat8": _COARSEST, r"\bfloat16|\bdot\w*\(": 4e-3, r"\bfloat32": 1e-4}
_CHUNK = 1 << 24  # elements, so that a comparison takes little memory
_SAMPLE = 1 << 16
_OUTLYING = 1e4  # times the median: such a value is a mask's, and says nothing of the others' rounding
_STEPS = 4  # of rounding, in a sum
_TIES = 0.01  # the share of 8-bit integers that may be rounded the other way


def tolerance_for(dtypes: Iterable[torch.dtype], source: str) -> float:
    """By the coarsest type that the kernel reads, writes or names. It is 0 if there are only integers."""
    of_tensors = [_TOLERANCES.get(dtype, _COARSEST) for dtype in dtypes if dtype.is_floating_point]
    return max([0.0, *of_tensors, *(value for pattern, value in _IN_SOURCE.items() if re.search(pattern, source))])


def are_close(got: Tensor, expected: Tensor, scale: float, tolerance: float) -> bool:
    misses = sum(int((~close).sum()) for close in closeness(got, expected, scale, tolerance))
    if misses and tolerance and got.dtype in (torch.int8, torch.uint8):
        return misses <= _TIES * got.numel() and all(
            (a.int() - b.int()).abs().max() <= 1 for a, b in _pairs(got, expected)
        )
    return not misses


def closeness(got: Tensor, expected: Tensor, scale: float, tolerance: float) -> Iterator[Tensor]:
    """For each element, in chunks."""
    for ours, theirs in _pairs(got, expected):
        if got.is_floating_point():
            wide = torch.promote_types(torch.float32, got.dtype if got.element_size() > 1 else torch.float32)
            limits = torch.finfo(got.dtype)
            relative, absolute = tolerance + limits.eps, tolerance * scale + limits.tiny * limits.eps
            yield torch.isclose(ours.to(wide), theirs.to(wide), relative, absolute, equal_nan=True)
        else:
            yield ours == theirs


def scale_of(values: Tensor) -> float:
    """The size of its larger elements. A sum that cancels is still as inexact as those are."""
    if not values.is_floating_point():
        return 0.0
    sizes = values.flatten()[:: values.numel() // _SAMPLE | 1].cpu().double().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes[sizes <= _OUTLYING * sizes.median()].quantile(0.99)) if len(sizes) else 0.0


def sample_of_written(bits: Tensor, is_written: Tensor) -> Tensor:
    """The first of each stretch, or zero. An index of them all would take eight bytes for each."""
    stretch = len(bits) // _SAMPLE | 1
    stretches = F.pad(is_written.to(torch.uint8), (0, -len(bits) % stretch)).view(-1, stretch)
    places = stretches.argmax(1) + torch.arange(0, len(bits), stretch, device=bits.device)
    return bits[places] * is_written[places]


def least_scale(dtype: torch.dtype, sums: int, inputs: Iterable[tuple[float, int]], tolerance: float) -> float:
    """Sums may all cancel, as the means of centred rows do. Their rounding still follows the size of their terms.

    Each input comes as its scale and its number of elements.
    """
    if not dtype.is_floating_point or not tolerance:
        return 0.0
    step = torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32).eps
    sizes = (scale * max(1, count / max(1, sums)) ** 0.5 for scale, count in inputs)
    return _STEPS * step * min(filter(None, sizes), default=0.0) / tolerance


def _pairs(got: Tensor, expected: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for ours, theirs in zip(got.flatten().split(_CHUNK), expected.flatten().split(_CHUNK)):
        yield ours, theirs.to(ours.device)
