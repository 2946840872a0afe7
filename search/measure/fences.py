"""Buffers that show a stray read or write."""

from __future__ import annotations

import ctypes
import mmap

import torch

from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.launcher import torch_dtype

POISON = 0xFF  # as any float this is NaN
_MARGIN_BYTES = 1024
_GUARD_BYTES = 32 << 20
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Fenced:
    """A poisoned buffer, between margins that are filled with `fence`. On the CPU an access beyond those crashes."""

    def __init__(self, buffer: Buffer, device: str, fence: int) -> None:
        size = buffer.dtype.bytes
        start = _MARGIN_BYTES + (0 if buffer.aligned else size)
        end = start + buffer.span * size
        self._fence, self._memory = fence, _guarded(end + _MARGIN_BYTES, device)
        self._margins, inside = (self._memory[:start], self._memory[end:]), self._memory[start:end]
        for margin in self._margins:
            margin.fill_(fence)
        inside.fill_(POISON if buffer.dtype.is_float else 0xA5)  # -1 is a likely result
        self.tensor = inside.view(torch_dtype(buffer.dtype)).as_strided(buffer.shape, buffer.strides)
        self._sealed: torch.Tensor | None = None

    def seal(self) -> None:
        """From now on the buffer itself must not change either."""
        self._sealed = self._memory.view(torch.int64).clone()

    def is_intact(self) -> bool:
        if self._sealed is not None:
            return torch.equal(self._memory.view(torch.int64), self._sealed)
        return all((margin == self._fence).all() for margin in self._margins)


def _guarded(size: int, device: str) -> torch.Tensor:
    size = ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE
    if device != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=_GUARD_BYTES)
    for guard in (memory.data_ptr() - _GUARD_BYTES, memory.data_ptr() + size):
        _mprotect(guard, _GUARD_BYTES, 0)
    return memory
