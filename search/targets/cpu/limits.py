"""Whether a schedule fits the processor's registers."""

from __future__ import annotations

from itertools import dropwhile
from math import prod

from torch_autosched.lowering.backends.cpu.hardware import Cpu, cpu_of
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.tree import Block, loops_around
from torch_autosched.lowering.schedule.schedule import Schedule


class FitsRegisters:
    def apply(self, sch: Schedule) -> bool:
        return all(_fits(block, cpu_of(sch.state.target)) for block in sch.state.blocks)


def _fits(block: Block, cpu: Cpu) -> bool:
    """A register tile needs an accumulator for each of its vectors, and a row of operands."""
    reducing = block.reduce_vars
    inside = dropwhile(lambda loop: loop.var not in reducing, loops_around(block))
    spatial = [loop for loop in inside if loop.var not in reducing]
    rows = prod(loop.extent for loop in spatial if loop.kind == "unrolled")
    lanes = prod(loop.extent for loop in spatial if loop.kind == "vector")
    vectors = ceil_div(lanes * block.compute.body.dtype.bytes, cpu.vector_bytes)
    return rows == 1 or vectors * (rows + 1) < cpu.vector_registers
