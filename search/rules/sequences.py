"""Blocks that go through some dimensions in order: scans, and writes whose elements may have one place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import loops_by_axis, put_in_order
from torch_autosched.search.rules.traits import by_stride


class SequenceLoops(NamedTuple):
    across: list[LoopRV]  # free to run in any order, from the outermost in memory
    along: list[LoopRV]
    runs_along_memory: bool


def dims_in_order(nest: Nest, block: Block, avoids_atomics: bool = False) -> tuple[int, ...]:
    if scan := nest.program.scan_of(block.output):
        return (scan.dim,)
    write = nest.program.write_of(block.output)
    return write.colliding_dims if write and (write.in_order or (write.reducer and avoids_atomics)) else ()


def sequence_innermost(sch: Schedule, block: BlockRV, dims: Sequence[int]) -> SequenceLoops:
    compute, loop_of = sch.get(block).compute, loops_by_axis(sch, block)
    along, axes = [compute.axes[dim] for dim in dims], by_stride(compute.axes, compute.store)
    across = [axis for axis in axes if axis not in along]
    put_in_order(sch, block, [loop_of[axis] for axis in across + along])
    return SequenceLoops([loop_of[axis] for axis in across], [loop_of[axis] for axis in along], axes[-1] in along)
