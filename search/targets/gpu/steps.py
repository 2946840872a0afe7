"""Sequences of primitives that several of a GPU's rules share."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from torch_autosched.lowering.backends.triton.descriptors import as_box
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.tree import Block, blocks_under, kernel_of, loops_around
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import fastest_instruction
from torch_autosched.search.rules.steps import choose, powers_of_two

# Below this many products, encoding descriptors at each launch may cost more than they save.
TMA_POINTS = 1 << 31
_MOST_THREADS = 1024


def warp_counts(sch: Schedule, fewest: int, most: int) -> list[int]:
    return powers_of_two(fewest, min(most, _MOST_THREADS // gpu_of(sch.state.target).warp_size))


def _tile(block: Block) -> list[Var]:
    return [loop.var for loop in loops_around(block) if loop.kind == "vector" and loop.extent > 1]


def can_store_by_tma(sch: Schedule, block: BlockRV) -> bool:
    node, nest = sch.get(block), sch.state
    return gpu_of(nest.target).has_tma and node.output in nest.program.outputs and bool(as_box(node.store, _tile(node)))


def offer_tma_loads(sch: Schedule, block: BlockRV, likely: bool) -> None:
    """Sample whether the block's tiles come through the tensor memory accelerator, if some can."""
    node, nest = sch.get(block), sch.state
    local = {other.output for other in blocks_under(kernel_of(node))}
    loads = (load.substitute(node.bindings) for load in node.compute.loads if load.buffer not in local)
    if gpu_of(nest.target).has_tma and any(as_box(load, _tile(node)) for load in loads):
        sch.annotate(block, "tma_loads", choose(sch, [0, 1], int(likely)))


def make_tile(sch: Schedule, block: BlockRV, loops: Sequence[LoopRV]) -> None:
    """Put a block's innermost loops, given outermost first, on a dot if one takes them. Else only vectorize them."""
    if loops and sch.get(block).compute.reducer == "add" and (dot := fastest_instruction(sch, block)):
        with suppress(ScheduleError):
            sch.tensorize(loops[0], dot.name)
            return
    for loop in loops:
        sch.vectorize(loop)
