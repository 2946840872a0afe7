"""The memory that measuring one task may take: twice its tensors and 1 GiB, and never more than is free."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.search.measure.workers.memory_use import available_bytes

# The rest of the GiB is for timing, and for what the allocator wastes.
_KEPT_BYTES, _WORKING_BYTES = 192 << 20, 384 << 20
_WORKING_BYTES_ON_A_CPU = 128 << 20  # smaller slices stay in its caches
_LEAST_WORKING_BYTES = 4 << 20


class Room(NamedTuple):
    """Beyond one set of the task's tensors, in bytes."""

    working: int  # for evaluating one slice of the reference
    kept: int  # for the expected results, and for further sets of inputs

    def keeping_only(self, needed: int, device: str) -> Room:
        """A GPU takes as long to launch a small slice's operators as to run them, so it gets what is left over."""
        spare = 0 if device == HOST else max(0, self.kept - needed)
        return Room(self.working + spare, self.kept - spare)


def tensor_bytes(program: Program) -> int:
    return sum(buffer.span * buffer.dtype.bytes for buffer in program.inputs + program.outputs)


def free_bytes(device: str) -> int:
    """What this process could still allocate. A worker that takes over half of the host's memory is ended."""
    if device == HOST:
        return available_bytes() // 2
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def most_bytes(program: Program) -> int:
    return 2 * tensor_bytes(program) + _KEPT_BYTES + _WORKING_BYTES


def room_for(program: Program, device: str) -> Room:
    tensors = tensor_bytes(program)
    share = max(0, free_bytes(device) - tensors) // 4
    working = _WORKING_BYTES_ON_A_CPU if device == HOST else _WORKING_BYTES
    return Room(max(_LEAST_WORKING_BYTES, min(working, share)), min(tensors + _KEPT_BYTES, share))
