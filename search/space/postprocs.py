"""Post-processors: last steps on a replayed schedule, and cheap reasons not to compile it."""

from __future__ import annotations

from itertools import dropwhile
from math import prod
from typing import Protocol

from torch_autosched.lowering.ir.index import ceil_div, next_power_of_two
from torch_autosched.lowering.ir.nest import Block, kernel_of, loops_around, walk
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import as_contraction

_WARP = 32
_MOST_VALUES_PER_THREAD = 128  # a thread has 255 registers; far more than this spills, and compiles for seconds


class Postproc(Protocol):
    def apply(self, sch: Schedule) -> bool:
        """Finish the schedule, with any primitives, and return whether it is worth measuring."""


def default_postprocs() -> list[Postproc]:
    return [FitsRegisters(), FitsSharedMemory()]


def _tile(block: Block) -> dict[object, int]:
    vectors = (loop for loop in loops_around(block) if loop.kind == "vector" and block.uses(loop.var))
    return {loop.var: next_power_of_two(loop.extent) for loop in vectors}


def _option(block: Block, key: str, default: int) -> int:
    return next((node.annotations[key] for node in walk(kernel_of(block)) if key in node.annotations), default)


class FitsRegisters:
    def apply(self, sch: Schedule) -> bool:
        fits = self._fits_gpu if sch.state.target.is_triton else self._fits_cpu
        return all(fits(sch, block) for block in sch.state.blocks)

    def _fits_gpu(self, sch: Schedule, block: Block) -> bool:
        tile, threads = _tile(block), _WARP * _option(block, "num_warps", 4)
        if not as_contraction(block.compute):
            return prod(tile.values()) <= _MOST_VALUES_PER_THREAD * threads
        accumulators = prod(size for var, size in tile.items() if var not in block.reduce_vars)
        if sch.state.program.precision == "ieee" and not all(b.dtype.is_half for b in block.compute.reads):
            return prod(tile.values()) <= 32 * _MOST_VALUES_PER_THREAD * threads // 2  # unrolled into FMAs
        return accumulators <= _MOST_VALUES_PER_THREAD * threads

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
    """A pipelined `tl.dot` keeps both its operand tiles in shared memory, once for each stage."""

    def apply(self, sch: Schedule) -> bool:
        target = sch.state.target
        for block in sch.state.blocks if target.is_triton else ():
            if as_contraction(block.compute):
                tile, loads = _tile(block), [load.substitute(block.bindings) for load in block.compute.loads]
                stage = sum(prod(tile.get(var, 1) for var in load.vars) * load.dtype.bytes for load in loads)
                if stage * _option(block, "num_stages", 3) > target.gpu.shared_bytes:
                    return False
        return True
