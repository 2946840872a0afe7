"""Sequences of primitives that several rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import log
from typing import Any

from torch_autosched.lowering.backends.triton.descriptors import as_box
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.expr import IndexValue, nodes
from torch_autosched.lowering.ir.index import Var, next_power_of_two, substitute_guards
from torch_autosched.lowering.ir.nest import Block, blocks_under, kernel_of, loops_around
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.traits import is_untouched

# Below this many operations, waking a second thread costs more than it saves.
THREADED_WORK = 1 << 15
# Below this many products, encoding descriptors at each launch may cost more than they save.
TMA_POINTS = 1 << 31


@dataclass(frozen=True)
class MatmulLoops:
    """A contraction's loops, in the order `batch`, `m`, `n`, `outer_depth`, `k`, `inner_depth`."""

    block: BlockRV
    batch: list[LoopRV]
    m: LoopRV
    n: LoopRV
    outer_depth: list[LoopRV]
    k: LoopRV
    inner_depth: list[LoopRV]


def choose(sch: Schedule, candidates: Iterable[Any], guess: Any) -> Any:
    """Sample among `candidates`. The one nearest to `guess` is the decision of the default schedule."""
    options = list(dict.fromkeys(candidates))
    if len(options) == 1:
        return options[0]
    return sch.sample_categorical(options, decision=options.index(nearest(options, guess)))


def nearest(options: Sequence[Any], guess: Any) -> Any:
    return guess if guess in options else min(options, key=lambda option: abs(log(option / max(guess, 1))))


def powers_of_two(low: int, high: int, extent: int | None = None) -> list[int]:
    """From `low` to `high`, stopping at the first that covers `extent`."""
    high = high if extent is None else min(high, max(low, next_power_of_two(extent)))
    return [1 << shift for shift in range(low.bit_length() - 1, high.bit_length())]


def extent(sch: Schedule, loop: LoopRV) -> int:
    return sch.get(loop).extent


def loops_by_axis(sch: Schedule, block: BlockRV) -> dict[Var, LoopRV]:
    """For an untouched block, the loop of each axis."""
    by_var = {sch.get(loop).var: loop for loop in sch.get_loops(block)}
    return {axis: by_var[index.as_var] for axis, index in sch.get(block).bindings.items()}


def put_in_order(sch: Schedule, block: BlockRV, loops: Sequence[LoopRV]) -> None:
    wanted = [sch.get(loop) for loop in loops]
    if [loop for loop in map(sch.get, sch.get_loops(block)) if loop in wanted] != wanted:
        sch.reorder(*loops)


def merge_trailing(
    sch: Schedule, block: BlockRV, loops: Sequence[LoopRV], only_store: bool = False
) -> tuple[list[LoopRV], LoopRV]:
    """Fuse the last of these adjacent loops, as many as leave the block's addresses and conditions linear."""
    node = sch.get(block)
    accesses = (node.compute.store, *(() if only_store else node.compute.loads))
    offsets = [access.substitute(node.bindings).offset for access in accesses]
    positions = () if only_store else (leaf for leaf in nodes(node.compute.body) if isinstance(leaf, IndexValue))
    offsets += [leaf.index.substitute(node.bindings) for leaf in positions]
    limits = node.store.run_time_bounds + substitute_guards(node.compute.domain, node.bindings)
    start, reach = len(loops), 1
    steps: list[int | None] = []
    for var in (sch.get(loop).var for loop in reversed(loops)):
        strides = [offset.stride(var) for offset in offsets]
        if var.extent > 1 and steps and (None in steps or strides != [(step or 0) * reach for step in steps]):
            break
        if var.extent > 1:
            steps, reach = steps or strides, reach * var.extent
        start -= 1
        if any(var in guard.index.vars for guard in limits):  # it may end early, which would leave gaps
            break
    return list(loops[:start]), sch.fuse(*loops[start:]) if loops[start + 1 :] else loops[start]


def attach_consumers(sch: Schedule, loop: LoopRV, accept: Callable[[Block], bool]) -> list[BlockRV]:
    """Move under `loop` each accepted block that can follow what is computed there."""
    attached = []
    for block in sch.state.blocks:
        if is_untouched(block) and accept(block) and sch.state.producers(block):
            handle = sch.get_block(block.name)
            with suppress(ScheduleError):
                if not _would_round_partial_results(sch, handle, loop):
                    sch.reverse_compute_at(handle, loop)
                    attached.append(handle)
    return attached


def _would_round_partial_results(sch: Schedule, block: BlockRV, loop: LoopRV) -> bool:
    """A reduction across `loop` keeps its result so far in memory, which a narrower type cannot hold."""
    compute = sch.get(block).compute
    if not compute.reducer or compute.output.dtype is compute.body.dtype:
        return False
    (trial := sch.copy()).reverse_compute_at(block, loop)
    around = [trial.get(handle) for handle in trial.get_loops(block)]
    return any(outer.var in trial.get(block).reduce_vars for outer in around[: around.index(trial.get(loop)) + 1])


def attach_epilogue(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[BlockRV]:
    """Move under `loop` the elementwise blocks that have one element for each of `block`'s."""
    size = sch.get(block).output.span
    return attach_consumers(sch, loop, lambda other: not other.compute.reducer and other.output.span == size)


def loops_below(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[LoopRV]:
    loops = sch.get_loops(block)
    return loops[[sch.get(handle) for handle in loops].index(sch.get(loop)) + 1 :]


def parallelize(sch: Schedule, loops: Sequence[LoopRV]) -> None:
    for loop in loops:
        sch.parallel(loop)


def warp_counts(sch: Schedule, fewest: int, most: int) -> list[int]:
    return powers_of_two(fewest, min(most, 1024 // sch.state.target.gpu.warp_size))


def _tile(block: Block) -> list[Var]:
    return [loop.var for loop in loops_around(block) if loop.kind == "vector" and loop.extent > 1]


def can_store_by_tma(sch: Schedule, block: BlockRV) -> bool:
    node, nest = sch.get(block), sch.state
    return nest.target.gpu.has_tma and node.output in nest.program.outputs and bool(as_box(node.store, _tile(node)))


def offer_tma_loads(sch: Schedule, block: BlockRV, likely: bool) -> None:
    """Sample whether the block's tiles come through the tensor memory accelerator, if some can."""
    node, nest = sch.get(block), sch.state
    local = {other.output for other in blocks_under(kernel_of(node))}
    loads = (load.substitute(node.bindings) for load in node.compute.loads if load.buffer not in local)
    if nest.target.gpu.has_tma and any(as_box(load, _tile(node)) for load in loads):
        sch.annotate(block, "tma_loads", choose(sch, [0, 1], int(likely)))


def threading_choices(sch: Schedule, work: int) -> list[bool]:
    """Whether to go parallel: both are worth trying near the threshold, the likelier first."""
    target = sch.state.target
    if target.is_triton or work >= 8 * THREADED_WORK:
        return [True]
    return [False] if work < THREADED_WORK // 8 else [work >= THREADED_WORK, work < THREADED_WORK]
