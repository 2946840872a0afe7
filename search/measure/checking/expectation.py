"""What a correct kernel may write to one output, and whether a given tensor is such."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.runtime.launcher import torch_dtype
from torch_autosched.search.measure.checking.bounded import Bounded
from torch_autosched.search.measure.checking.fences import is_poison
from torch_autosched.search.measure.checking.reference import Reference
from torch_autosched.search.measure.checking.slicing import Box, as_slices, chunks, volume

_SCANNED_AT_ONCE = 1 << 22
_EXACT_INTEGERS = 2.0**53

# The least and the greatest value allowed, in the output's own type. NaN is allowed where the greatest is NaN.
Limits = tuple[Tensor, Tensor]


class Expectation:
    """Keeps the limits of as many slices as `room` bytes hold. Those of the others are worked out at each use."""

    def __init__(self, buffer: Buffer, boxes: Sequence[Box], reference: Callable[[], Reference], room: int) -> None:
        self._buffer, self._reference = buffer, reference
        self._slices: list[tuple[Box, Limits | None]] = []
        checked = sum(map(volume, boxes))
        self._is_sampled = checked < prod(buffer.shape)

        # One allocation, since many small ones would pin the allocator's blocks between them.
        dtype = _comparable_type(buffer.dtype)
        source, capacity = reference(), min(checked, room // (2 * dtype.itemsize))
        free = torch.empty(2, capacity, dtype=dtype, device=source.device)
        self.bytes, decisive = free.nbytes, 0.0
        for box in (part for large in boxes for part in source.slices(buffer, large)):
            value, error = expected = source.values(buffer, box)
            decisive += float((error.isfinite() & ~value.isnan()).double().mean()) * volume(box)
            kept = None
            if volume(box) <= free.shape[1]:
                low, high = (row[: volume(box)].view(value.shape) for row in free)
                for place, limit in zip((low, high), _limits(expected, buffer.dtype)):
                    place.copy_(limit)
                kept, free = (low, high), free[:, volume(box) :]
            self._slices.append((box, kept))
        self.decisive_share = decisive / checked  # of the elements, those that a wrong kernel would get visibly wrong

    @property
    def is_kept_whole(self) -> bool:
        return all(limits for _, limits in self._slices)

    def difference(self, actual: Tensor, ignored: Tensor | None = None) -> str | None:
        dtype = _comparable_type(self._buffer.dtype)
        actual = actual.view(dtype) if actual.dtype == torch.bool else actual.to(dtype)
        suspects = [(box, None) for box in _suspects(actual)] if self._is_sampled else []
        reference = self._reference() if suspects or not self.is_kept_whole else None
        for box, limits in (*self._slices, *suspects):
            if limits is None:
                assert reference is not None
                limits = _limits(reference.values(self._buffer, box), self._buffer.dtype)
            part = actual[as_slices(box)]
            if problem := _outside(
                part if ignored is None else limits[0].where(ignored[as_slices(box)], part), limits, box
            ):
                return problem
        return None


def _comparable_type(dtype: DType) -> torch.dtype:
    """It holds the same values, and PyTorch can order them."""
    return torch.float16 if dtype.is_float8 else torch.uint8 if dtype is DType.bool else torch_dtype(dtype)


def _limits(expected: Bounded, dtype: DType) -> Limits:
    value, error = expected
    if not dtype.is_float:
        least, greatest = map(int, dtype.limits)
        value, width = value.long(), error.clamp(max=_EXACT_INTEGERS).long()
        low = torch.minimum(value - width, value).clamp(min=least).masked_fill(error >= _EXACT_INTEGERS, least)
        high = torch.maximum(value + width, value).clamp(max=greatest).masked_fill(error >= _EXACT_INTEGERS, greatest)
        return low.to(_comparable_type(dtype)), high.to(_comparable_type(dtype))
    error = error.nan_to_num(0, torch.inf)
    low, high = _rounded(value - error, dtype, towards=torch.inf), _rounded(value + error, dtype, towards=-torch.inf)
    return low.masked_fill(error.isinf(), -torch.inf), high.masked_fill(error.isinf(), torch.nan)


def _rounded(limit: Tensor, dtype: DType, towards: float) -> Tensor:
    """In one direction, so that storing a limit never loosens it."""
    nearest = limit.to(_comparable_type(dtype))
    is_looser = nearest < limit if towards > 0 else nearest > limit
    return torch.where(is_looser, nearest.nextafter(nearest.new_full((), towards)), nearest)


def _outside(actual: Tensor, limits: Limits, box: Box) -> str | None:
    low, high = limits
    if ((actual >= low) & (actual <= high)).all():
        return None
    right = ((actual >= low) & ~(actual > high)) | (actual.isnan() & high.isnan())
    if right.all():
        return None
    at = np.unravel_index(int((~right).flatten().byte().argmax()), right.shape)
    least, greatest = low[at].item(), high[at].item()
    allowed = f"{least} to {greatest}" if least < greatest else least
    return (
        f"{int((~right).sum())} of {right.numel()} elements are off, "
        f"the first at {[side[n] for side, n in zip(box, at)]}: {actual[at].item()} instead of {allowed}"
    )


def _suspects(actual: Tensor) -> Iterator[Box]:
    """Of a whole output, the elements most likely to be unwritten or stray: the poisoned, the NaN and the extreme."""
    scores: list[Callable[[Tensor], Tensor]] = [
        lambda part: is_poison(part).byte(),
        lambda part: part.isnan().byte(),
        lambda part: part.nan_to_num(0),
        lambda part: -part.nan_to_num(0) if part.is_floating_point() else ~part,
    ]
    parts = list(chunks(actual.shape, _SCANNED_AT_ONCE))
    for score in scores:
        peaks = torch.stack([score(actual[part]).max() for part in parts]).tolist()
        part = parts[peaks.index(max(peaks))]
        at = np.unravel_index(int(score(actual[part]).flatten().argmax()), actual[part].shape)
        yield tuple(range(side.start + n, side.start + n + 1) for side, n in zip(part, map(int, at)))
