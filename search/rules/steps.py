"""Sequences of primitives that several rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import log, prod
from typing import Any, NamedTuple

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.expr import IndexValue, accessed, loads, nodes
from torch_autosched.lowering.ir.index import Var, next_power_of_two, substitute_guards
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.traits import is_untouched


def choose(sch: Schedule, candidates: Iterable[Any], guess: Any) -> Any:
    """Sample among `candidates`. The one nearest to `guess` is the decision of the default schedule."""
    options = list(dict.fromkeys(candidates))
    if len(options) == 1:
        return options[0]
    return sch.sample_categorical(options, decision=options.index(nearest(options, guess)))


def nearest(options: Sequence[Any], guess: Any) -> Any:
    return guess if guess in options else min(options, key=lambda option: abs(log(option / max(guess, 1))))


class SharedChoices:
    """Blocks that are scheduled alike take each named decision together, so that they do not multiply the space."""

    def __init__(self, sch: Schedule) -> None:
        self._sch, self._taken = sch, dict[str, Any]()

    def __call__(self, name: str, candidates: Iterable[Any], guess: Any) -> Any:
        if name not in self._taken:
            self._taken[name] = choose(self._sch, candidates, guess)
        return self._taken[name]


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
    """Fuse the last of these loops: as many as are adjacent, and leave the block's addresses and conditions linear."""
    node = sch.get(block)
    accesses = (node.compute.store, *(() if only_store else node.compute.loads))
    offsets = [access.substitute(node.bindings).offset for access in accesses]
    if write := sch.state.program.write_of(node.output):
        place = write.place_of(node.store.indices)
        offsets += [access.offset for access in (accessed(place), *loads(place))]
    positions = () if only_store else (leaf for leaf in nodes(node.compute.body) if isinstance(leaf, IndexValue))
    offsets += [leaf.index.substitute(node.bindings) for leaf in positions]
    limits = node.store.run_time_bounds + substitute_guards(node.compute.domain, node.bindings)
    start, reach = len(loops), 1
    steps: list[int | None] = []
    for loop in map(sch.get, reversed(loops)):
        var, strides = loop.var, [offset.stride(loop.var) for offset in offsets]
        if start < len(loops) and loop.children != [sch.get(loops[start])]:  # something else stands between them
            break
        if var.extent > 1 and steps and (None in steps or strides != [(step or 0) * reach for step in steps]):
            break
        if var.extent > 1:
            steps, reach = steps or strides, reach * var.extent
        start -= 1
        if any(var in guard.index.vars for guard in limits):  # it may end early, which would leave gaps
            break
    return list(loops[:start]), sch.fuse(*loops[start:]) if loops[start + 1 :] else loops[start]


def attach_consumers(
    sch: Schedule, loop: LoopRV, accept: Callable[[Block], bool], is_grid: bool = False
) -> list[BlockRV]:
    """Move under `loop` each accepted block that can follow what is computed there.

    If it `is_grid`, it and the loops around it are to run in parallel, so no block may reduce across them.
    """
    attached = []
    for block in sch.state.blocks:
        is_free = is_untouched(block) and not sch.state.program.is_apart(block.output)
        if is_free and accept(block) and sch.state.producers(block):
            handle = sch.get_block(block.name)
            # A reduction across the loop keeps its result so far in memory, which a narrower type cannot hold.
            must_end_inside = block.compute.reducer and (is_grid or block.output.dtype is not block.compute.body.dtype)
            with suppress(ScheduleError):
                if not (must_end_inside and _would_reduce_across(sch, handle, loop)):
                    sch.reverse_compute_at(handle, loop)
                    attached.append(handle)
    return attached


def _would_reduce_across(sch: Schedule, block: BlockRV, loop: LoopRV) -> bool:
    (trial := sch.copy()).reverse_compute_at(block, loop)
    around = [trial.get(handle) for handle in trial.get_loops(block)]
    return any(outer.var in trial.get(block).reduce_vars for outer in around[: around.index(trial.get(loop)) + 1])


def attach_epilogue(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[BlockRV]:
    """Move under `loop` the elementwise blocks that have one element for each of `block`'s."""
    size = prod(sch.get(block).output.shape)
    return attach_consumers(sch, loop, lambda other: not other.compute.reducer and other.compute.points == size)


def loops_below(sch: Schedule, block: BlockRV, loop: LoopRV) -> list[LoopRV]:
    loops = sch.get_loops(block)
    return loops[[sch.get(handle) for handle in loops].index(sch.get(loop)) + 1 :]


def parallelize(sch: Schedule, loops: Sequence[LoopRV]) -> None:
    for loop in loops:
        sch.parallel(loop)


class TileSizes(NamedTuple):
    """The arguments of `choose`."""

    candidates: list[int]
    guess: int
