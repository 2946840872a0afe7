"""Fit short-lived buffers into one allocation, reusing the room of those that nothing reads any more."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_autosched.lowering.ir.index import ceil_div

_ALIGNMENT = 256


class Lifetime(NamedTuple):
    """A buffer of `size` bytes, in use from call `first` to call `last`, both included."""

    size: int
    first: int
    last: int


def plan_arena(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the size of the whole. Large ones go first, each as low as it fits."""
    offsets = [0] * len(buffers)
    placed: list[tuple[int, int, Lifetime]] = []
    for position, buffer in sorted(enumerate(buffers), key=lambda pair: -pair[1].size):
        size, offset = ceil_div(buffer.size, _ALIGNMENT) * _ALIGNMENT, 0
        for start, end, _ in sorted(p for p in placed if p[2].first <= buffer.last and buffer.first <= p[2].last):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[position] = offset
        placed.append((offset, offset + size, buffer))
    return offsets, max((end for _, end, _ in placed), default=0)
