"""Call compiled C."""

import ctypes
from collections.abc import Sequence

import torch  # loaded first, so that kernels bind to its OpenMP runtime and share its threads

from torch_autosched.lowering.cpu.compile import shared_library
from torch_autosched.lowering.cpu.emit import ENTRY_POINT
from torch_autosched.lowering.lowered import Lowered


class CpuEntry:
    def __init__(self, lowered: Lowered) -> None:
        self._function = ctypes.CDLL(str(shared_library(lowered)))[ENTRY_POINT]
        self._function.argtypes = [*[ctypes.c_void_p] * len(lowered.buffers), ctypes.c_int]
        self._function.restype = None

    def __call__(self, addresses: Sequence[int], device: object) -> None:
        self._function(*addresses, torch.get_num_threads())
