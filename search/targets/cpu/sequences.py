"""Scans and colliding writes on the CPU. Threads take whole sequences, so none needs an atomic, and results repeat."""

from __future__ import annotations

from math import prod

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.sequences import dims_in_order, sequence_innermost
from torch_autosched.search.rules.steps import choose, extent, parallelize, powers_of_two
from torch_autosched.search.targets.cpu.threads import threading_choices

_WIDEST = 1024  # sequences that are taken side by side


class FollowSequences:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if not (dims := dims_in_order(sch.state, sch.get(block), avoids_atomics=True)):
            return [sch]
        choices = threading_choices(sch.get(block).compute.points)
        return [_build(sch.copy(), block, dims, is_threaded) for is_threaded in choices]


def _build(sch: Schedule, block: BlockRV, dims: tuple[int, ...], is_threaded: bool) -> Schedule:
    grid, steps, runs_along_memory = sequence_innermost(sch, block, dims)
    if runs_along_memory:
        sch.vectorize(steps[-1])
    else:
        count, cpu = extent(sch, grid[-1]), cpu_of(sch.state.target)
        parts = ceil_div(cpu.threads, prod(extent(sch, loop) for loop in grid[:-1])) if is_threaded else 1
        share = min(_WIDEST, ceil_div(count, parts * cpu.lanes) * cpu.lanes)
        grid[-1], lanes = sch.split(grid[-1], [None, choose(sch, [*powers_of_two(16, _WIDEST, count), share], share)])
        sch.reorder(*steps, lanes)
        sch.vectorize(lanes)
    if is_threaded:
        parallelize(sch, grid)
    return sch
