"""Buffers that show a stray read or write."""

from __future__ import annotations

import ctypes
import mmap

import torch
from torch import Tensor

from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.lowering.runtime.launcher import torch_dtype

POISON = 0xFF  # as any float this is NaN
_INTEGER_POISON = 0xA5  # since -1 is a likely result
_MARGIN_BYTES = 1024
_GUARD_BYTES = 32 << 20
_WORDS_IN_A_SUM = 64
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Fenced:
    """A poisoned buffer, between margins that are filled with `fence`. It lies at the start of a `memory_for` it."""

    def __init__(self, buffer: Buffer, memory: Tensor, fence: int) -> None:
        start = _MARGIN_BYTES + (0 if buffer.aligned else buffer.dtype.bytes)
        end = start + buffer.span * buffer.dtype.bytes
        self._fence, self._memory = fence, memory[: _fenced_bytes(buffer)]
        self._margins, inside = (self._memory[:start], self._memory[end:]), self._memory[start:end]
        for margin in self._margins:
            margin.fill_(fence)
        inside.fill_(POISON if buffer.dtype.is_float else _INTEGER_POISON)
        self.tensor = inside.view(torch_dtype(buffer.dtype)).as_strided(buffer.shape, buffer.strides)
        self._seal: Tensor | None = None

    def seal(self) -> None:
        """From now on the buffer itself must not change either."""
        self._seal = self._checksums()

    def is_intact(self) -> bool:
        if self._seal is not None:
            return torch.equal(self._checksums(), self._seal)
        return all((margin == self._fence).all() for margin in self._margins)

    def _checksums(self) -> Tensor:
        """A copy to compare with would double the memory."""
        return self._memory.view(torch.int64).view(-1, _WORDS_IN_A_SUM).sum(1)


def is_poison(values: Tensor) -> Tensor:
    """Where an output is as it was before the kernel ran."""
    bits = getattr(torch, f"int{8 * values.itemsize}")
    pattern = bytes([POISON if values.is_floating_point() else _INTEGER_POISON]) * values.itemsize
    return values.view(bits) == int.from_bytes(pattern, signed=True)


def memory_for(buffer: Buffer, device: str) -> Tensor:
    """Room for the buffer and its margins. On the CPU an access beyond those crashes."""
    size = _fenced_bytes(buffer)
    if device != HOST:
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=_GUARD_BYTES)
    for guard in (memory.data_ptr() - _GUARD_BYTES, memory.data_ptr() + size):
        _mprotect(guard, _GUARD_BYTES, 0)
    return memory


def _fenced_bytes(buffer: Buffer) -> int:
    elements = buffer.span + (0 if buffer.aligned else 1)
    return ceil_div(elements * buffer.dtype.bytes + 2 * _MARGIN_BYTES, mmap.PAGESIZE) * mmap.PAGESIZE
