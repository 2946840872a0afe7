"""Post-processors: last steps on a replayed schedule, and cheap reasons not to compile it."""

from __future__ import annotations

from itertools import dropwhile
from math import prod
from typing import Protocol

from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.nest import Block, loops_around
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.targets.gpu.estimate import footprints

_REGISTER_SLACK = 1.1


class Postproc(Protocol):
    def apply(self, sch: Schedule) -> bool:
        """Finish the schedule, with any primitives, and return whether it is worth measuring."""


def default_postprocs() -> list[Postproc]:
    return [FitsRegisters(), FitsSharedMemory()]


class FitsRegisters:
    """On a GPU the estimate is rough, so only a clear overflow is rejected. The compiler has the last word."""

    def apply(self, sch: Schedule) -> bool:
        nest = sch.state
        if nest.target.is_triton:
            return all(k.registers <= _REGISTER_SLACK * k.most_registers(nest.target.gpu) for k in footprints(nest))
        return all(self._fits_cpu(sch, block) for block in nest.blocks)

    def _fits_cpu(self, sch: Schedule, block: Block) -> bool:
        """A register tile needs an accumulator for each of its vectors, and a row of operands."""
        cpu, reducing = sch.state.target.cpu, block.reduce_vars
        inside = list(dropwhile(lambda loop: loop.var not in reducing, loops_around(block)))
        rows, lanes = (
            prod(loop.extent for loop in inside if loop.kind == kind and loop.var not in reducing)
            for kind in ("unrolled", "vector")
        )
        vectors = ceil_div(lanes * block.compute.body.dtype.bytes, cpu.vector_bytes)
        return rows == 1 or vectors * (rows + 1) < cpu.vector_registers


class FitsSharedMemory:
    def apply(self, sch: Schedule) -> bool:
        target = sch.state.target
        return not target.is_triton or all(k.shared_bytes <= target.gpu.shared_bytes for k in footprints(sch.state))
