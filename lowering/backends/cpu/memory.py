"""Memory that is quick to write. The first write to a fresh page costs more than most kernels spend on it."""

from __future__ import annotations

import ctypes
import mmap
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_HUGE_BYTES = 4 << 20
_MOST_KEPT_BYTES = 256 << 20  # laid out for the top of a range; only the pages that calls have used are resident
_kept = threading.local()
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(tensor: Tensor) -> None:
    """Only a hint, for a dense tensor that is about to be written whole."""
    if tensor.nbytes >= _FEWEST_HUGE_BYTES:
        before = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - before, tensor.nbytes + before, mmap.MADV_HUGEPAGE)


def scratch(size: int) -> Tensor:
    """At least `size` bytes, which are the caller's until its thread asks again."""
    memory = getattr(_kept, "memory", None)
    if memory is None or memory.nbytes < size:
        import torch

        memory = _kept.memory = None  # freed before its successor is allocated
        prefer_huge_pages(memory := torch.empty(size, dtype=torch.uint8, device="cpu"))
        _kept.memory = memory if size <= _MOST_KEPT_BYTES else None
    return memory
