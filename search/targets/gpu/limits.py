"""Whether a schedule can fit a multiprocessor. Only what surely cannot is rejected; ptxas decides the rest."""

from math import prod

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.targets.gpu.estimate import footprints

_IDLE_PENALTY = 1.3


class FitsRegisters:
    def apply(self, sch: Schedule) -> bool:
        gpu = gpu_of(sch.state.target)
        return all(kernel.least_registers < kernel.most_registers(gpu) for kernel in footprints(sch.state))


class FitsSharedMemory:
    def apply(self, sch: Schedule) -> bool:
        most = gpu_of(sch.state.target).shared_bytes
        return all(kernel.least_shared_bytes <= most for kernel in footprints(sch.state))


def overflow(nest: Nest) -> float:
    """The factor by which it likely needs more registers and shared memory than there are; 1 if it should fit."""
    gpu = gpu_of(nest.target)
    return prod(
        max(kernel.registers / kernel.most_registers(gpu), 1) * max(kernel.shared_bytes / gpu.shared_bytes, 1)
        for kernel in footprints(nest)
    )


def idleness(nest: Nest) -> float:
    """A factor against a schedule whose main launch leaves multiprocessors idle.

    The estimate often calls that a tie. But a lone program hides no latency that the estimate has missed.
    """
    gpu = gpu_of(nest.target)
    main = max(footprints(nest), key=lambda kernel: kernel.microseconds(gpu))
    return _IDLE_PENALTY if main.programs < gpu.multiprocessors else 1
