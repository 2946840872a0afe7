"""Sequences of primitives that several of a GPU's rules share."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import prod

from torch_autosched.lowering.backends.triton.descriptors import as_box
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.approximation import may_approximate
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.index import ZERO, Var, next_power_of_two, substitute_guards
from torch_autosched.lowering.ir.tree import Block, blocks_under, kernel_of, loops_around
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import fastest_instruction
from torch_autosched.search.rules.steps import SharedChoices, extent, loops_below, powers_of_two
from torch_autosched.search.rules.traits import is_frozen, is_untouched

# Below this many products, encoding descriptors at each launch may cost more than they save.
TMA_POINTS = 1 << 31
_MOST_THREADS = 1024
_SMALL_KERNEL = 1 << 20  # elements; its launch takes longer than its work
_STATISTIC_TILE = 4096  # elements


def warp_counts(sch: Schedule, fewest: int, most: int) -> list[int]:
    return powers_of_two(fewest, min(most, _MOST_THREADS // gpu_of(sch.state.target).warp_size))


def _tile(block: Block) -> list[Var]:
    return [loop.var for loop in loops_around(block) if loop.kind == "vector" and loop.extent > 1]


def can_store_by_tma(sch: Schedule, block: BlockRV) -> bool:
    node, nest = sch.get(block), sch.state
    if not gpu_of(nest.target).has_tma or node.output not in nest.program.results:
        return False
    units = {loop.var: ZERO for loop in loops_around(node) if loop.extent == 1}
    box = as_box(node.store.substitute(units), _tile(node))
    # The tensor's edges are all that cut a box short, so a tile that ends with its group of channels is none.
    cuts = (guard for guard in substitute_guards(node.spatial_guards, units) if guard.index.vars & set(_tile(node)))
    return box is not None and set(cuts) <= set(box.bounds)


def offer_tma_loads(sch: Schedule, block: BlockRV, likely: bool, shared: SharedChoices | None = None) -> None:
    """Sample whether the block's tiles come through the tensor memory accelerator, if some can."""
    node, nest = sch.get(block), sch.state
    local = {other.output for other in blocks_under(kernel_of(node))}
    loads = (load.substitute(node.bindings) for load in node.compute.loads if load.buffer not in local)
    if gpu_of(nest.target).has_tma and any(as_box(load, _tile(node)) for load in loads):
        sch.annotate(block, "tma_loads", (shared or SharedChoices(sch))("tma_loads", [0, 1], int(likely)))


def make_tile(sch: Schedule, block: BlockRV, loops: Sequence[LoopRV]) -> None:
    """Put a block's innermost loops, given outermost first, on a dot if one takes them. Else only vectorize them."""
    if loops and sch.get(block).compute.reducer == "add" and (dot := fastest_instruction(sch, block)):
        with suppress(ScheduleError):
            sch.tensorize(loops[0], dot.name)
            return
    for loop in loops:
        sch.vectorize(loop)


def finish_kernel(sch: Schedule, block: BlockRV) -> None:
    """It is no decision of the search: where the types allow fast arithmetic, every candidate has it."""
    if may_approximate(sch.state.program):
        sch.annotate(block, "fast_math", 1)


def joined_a_neighbour(sch: Schedule, block: BlockRV) -> bool:
    """Its kernel shares the launch and the warps of an earlier one, if it needs nothing from there on.

    Both must be elementwise, or small.
    """
    nest, node = sch.state, sch.get(block)
    for kernel in nest.root.children[: nest.root.children.index(kernel_of(node))]:
        owner = next((other for other in blocks_under(kernel) if "num_warps" in other.annotations), None)
        computes = [member.compute for root in (kernel, kernel_of(node)) for member in blocks_under(root)]
        is_small = all(compute.points <= _SMALL_KERNEL and not is_product(compute) for compute in computes)
        is_suitable = is_small or not any(compute.reducer for compute in computes)
        if owner and is_suitable and not is_frozen(nest, owner) and not is_frozen(nest, node):
            with suppress(ScheduleError):
                sch.join_launch(block, sch.get_block(owner.name))
                return True
    return False


def pull_in_statistics(sch: Schedule, program: LoopRV) -> None:
    """Have each program work out the few values that it needs of earlier reductions, to save their launch."""
    nest = sch.state
    for other in reversed(nest.blocks):
        is_needed = any(kernel_of(user) is kernel_of(sch.get(program)) for user in nest.consumers(other))
        if is_needed and is_untouched(other):
            block = sch.get_block(other.name)
            with suppress(ScheduleError):
                sch.compute_at(block, program)
                _as_tiles(sch, block, program)


def _as_tiles(sch: Schedule, block: BlockRV, program: LoopRV) -> None:
    loops = loops_below(sch, block, program)
    reducing = [loop for loop in loops if sch.get(loop).var in sch.get(block).reduce_vars]
    results = [loop for loop in loops if loop not in reducing]
    lanes = _STATISTIC_TILE // prod(next_power_of_two(extent(sch, loop)) for loop in results)
    if reducing and prod(extent(sch, loop) for loop in reducing) > lanes:
        reducing = sch.split(sch.fuse(*reducing), [None, max(16, lanes)])[1:]
    for loop in results + reducing:
        sch.vectorize(loop)
