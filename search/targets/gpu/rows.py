"""Reductions in Triton: a program takes a tile of rows through a reduction and all that follows it."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from math import prod

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import blocks_under, kernel_of
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.rows import (
    LONG_ROW,
    SMALLEST_PART,
    Member,
    attach_row_by_row,
    inline_row_sized_blocks,
    row_length,
    rows_outermost,
    runs_along_memory,
    with_rows_split,
)
from torch_autosched.search.rules.steps import TileSizes, choose, extent, merge_trailing, parallelize, powers_of_two
from torch_autosched.search.rules.traits import is_untouched, largest_load
from torch_autosched.search.targets.gpu.steps import warp_counts

_LONGEST_WHOLE_ROW = 8192  # that is held as one tile
_SHORTEST_LOOPED_ROW = 256  # a shorter one is always held whole
_TILE = 2048  # elements
_ELEMENTS_PER_WARP = 512
_ACROSS = 64  # rows of a tile, where rows are closer together than their elements


class _Form(Enum):
    WHOLE = auto()  # a row is loaded once, and stays in registers
    LOOPED = auto()  # each block loops along the row
    ROLLING = auto()  # one loop serves a maximum and the sums of exponentials under it


class SplitLongRows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        units = gpu_of(sch.state.target).multiprocessors
        if runs_along_memory(sch.get(block).compute):
            return with_rows_split(sch, block, units, LONG_ROW, SMALLEST_PART)
        # A program needs many rows to read whole cache lines.
        return with_rows_split(sch, block, enough_rows=2 * units * _ACROSS, shortest=8 * _ACROSS, smallest_part=_ACROSS)


class FuseRows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute = sch.get(block).compute
        if not compute.reducer:
            return [sch]
        fits = prod(next_power_of_two(axis.extent) for axis in compute.reduce_axes) <= _LONGEST_WHOLE_ROW
        forms = [_Form.WHOLE] if fits else []
        if row_length(compute) > _SHORTEST_LOOPED_ROW or not fits:
            forms.append(_Form.LOOPED)
        if not runs_along_memory(compute):
            forms.reverse()
        spaces = [_build(sch.copy(), block, form) for form in forms]
        if not fits and compute.reducer in ("max", "maxnum") and compute.axes:
            with suppress(ScheduleError):
                spaces.insert(0, _build(sch.copy(), block, _Form.ROLLING))
        return spaces


def _build(sch: Schedule, block: BlockRV, form: _Form) -> Schedule:
    compute, is_looped = sch.get(block).compute, form is not _Form.WHOLE
    spatial, reducing = rows_outermost(sch, block)
    members, length, height, width = [Member(block, reducing)], row_length(compute), 1, None
    if spatial:
        if is_looped:
            inline_row_sized_blocks(sch, compute)
        outer, rows = merge_trailing(sch, block, spatial)
        heights, height = _tile_heights(compute, extent(sch, rows), is_looped)
        rows, row_tile = sch.split(rows, [None, choose(sch, heights, height)])
        sch.vectorize(row_tile)
        parallelize(sch, [*outer, rows])
        if form is _Form.ROLLING:
            width, members = _row_width(sch, length, height), []
            _roll_sums(sch, block, reducing, width)
        members += attach_row_by_row(sch, rows)

    if is_looped and width is None:
        width = _row_width(sch, length, height)
    for member in members:
        _tile_row(sch, member, width)
    if is_looped:  # a whole row is loaded once for all its readers, as long as they load it alike
        _hint_eviction(sch, block)
    elements = height * (_TILE // height if is_looped else next_power_of_two(length))
    warps = min(8, max(1, elements // _ELEMENTS_PER_WARP))
    sch.annotate(block, "num_warps", choose(sch, warp_counts(sch, 1, 32), warps))
    return sch


def _tile_heights(compute: Compute, rows: int, is_looped: bool) -> TileSizes:
    length = row_length(compute)
    if runs_along_memory(compute):
        heights, guess = powers_of_two(1, 256, rows), max(1, _ELEMENTS_PER_WARP // next_power_of_two(length))
    else:
        heights, guess = powers_of_two(1, _TILE, rows), max(_ACROSS, _TILE // next_power_of_two(length))
    if not is_looped:
        guess = min(guess, max(1, _LONGEST_WHOLE_ROW // length))
    return TileSizes(heights, min(heights[-1], guess))


def _tile_row(sch: Schedule, member: Member, width: object) -> None:
    """Vectorize one block's own loops along the row: in pieces of `width`, or whole if that is None."""
    if not (along := member.along_the_row(sch)):
        return
    if width is None and prod(extent(sch, loop) for loop in member.loops) <= _LONGEST_WHOLE_ROW:
        for loop in member.loops:  # a row of short reductions
            if loop not in along:
                sch.vectorize(loop)
    outer, inner = merge_trailing(sch, member.block, along)
    if width is None:
        for loop in (*outer, inner):
            sch.vectorize(loop)
    else:
        step, lanes = sch.split(inner, [None, width])
        sch.annotate(step, "peel", 1)
        sch.vectorize(lanes)


def _row_width(sch: Schedule, length: int, height: int) -> object:
    return choose(sch, powers_of_two(16, _LONGEST_WHOLE_ROW, length), _TILE // height)


def _roll_sums(sch: Schedule, peak: BlockRV, loops: list[LoopRV], width: object) -> None:
    sums = [other for other in sch.state.blocks if other.compute.reducer == "add" and is_untouched(other)]
    if len(loops) != 1 or not sums:
        raise ScheduleError("there is no sum along the same axis")
    step, lanes = sch.split(loops[0], [None, width])
    sch.vectorize(lanes)
    sch.rolling_update(sch.get_block(sums[0].name), step)
    sch.annotate(step, "peel", 1)


def _hint_eviction(sch: Schedule, block: BlockRV) -> None:
    """Keep a row in the caches for as long as another pass will read it."""
    source = largest_load(sch.get(block).compute).buffer
    members = blocks_under(kernel_of(sch.get(block)))
    readers = [other for other in members if any(load.buffer == source for load in other.compute.loads)]
    if source not in sch.state.program.inputs:
        return
    for reader in readers:
        hint = "evict_first" if reader is readers[-1] else "evict_last"
        likely = hint if len(readers) > 1 else "default"
        sch.annotate(sch.get_block(reader.name), "eviction_policy", choose(sch, ["default", hint], likely))
