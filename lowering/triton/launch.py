"""Launch compiled Triton kernels on the GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_autosched.lowering.lowered import Lowered
from torch_autosched.lowering.triton.compile import compile_launch


class CudaEntry:
    """Runs on the current stream of the device that holds the tensors."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._bound: dict[int, list[tuple[Any, tuple[int, ...]]]] = {}

    def __call__(self, addresses: Sequence[int], device: torch.device) -> None:
        if device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(addresses, device)
        if device.index not in self._bound:  # a compiled kernel is loaded on one device, when first bound
            self._bound[device.index] = [
                (compile_launch(self._lowered, launch)[launch.grid], launch.arguments)
                for launch in self._lowered.launches
            ]
        for run, arguments in self._bound[device.index]:
            run(*[addresses[position] for position in arguments])
