"""Whether a schedule should fit a multiprocessor. The estimate is rough, and the compiler has the last word."""

from __future__ import annotations

from math import prod

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.targets.gpu.estimate import footprints

_REGISTER_SLACK = 1.1


class FitsRegisters:
    def apply(self, sch: Schedule) -> bool:
        gpu = gpu_of(sch.state.target)
        return all(kernel.registers <= _REGISTER_SLACK * kernel.most_registers(gpu) for kernel in footprints(sch.state))


class FitsSharedMemory:
    def apply(self, sch: Schedule) -> bool:
        return all(kernel.shared_bytes <= gpu_of(sch.state.target).shared_bytes for kernel in footprints(sch.state))


def overflow(nest: Nest) -> float:
    """The factor by which it needs more registers and shared memory than there are; 1 if it fits."""
    gpu = gpu_of(nest.target)
    return prod(
        max(kernel.registers / kernel.most_registers(gpu), 1) * max(kernel.shared_bytes / gpu.shared_bytes, 1)
        for kernel in footprints(nest)
    )
