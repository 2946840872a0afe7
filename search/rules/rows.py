"""Rules for reductions whose terms are not reused: sums, softmax, norms, matrix-vector products."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.nest import Block, Nest, blocks_under, kernel_of
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import (
    attach_consumers,
    choose,
    extent,
    loops_below,
    loops_by_axis,
    merge_trailing,
    parallelize,
    powers_of_two,
    put_in_order,
    threading_choices,
    warp_counts,
)
from torch_autosched.search.rules.traits import as_contraction, by_stride, is_untouched, largest_load

_TRITON_WHOLE_ROW = 8192  # the longest row that is held as one tile
_TRITON_TILE = 2048
_ACROSS = 64  # rows of a tile, where rows are closer together than their elements
_CPU_KEPT_ELEMENTS = 1 << 16  # the most that is kept on the stack and not computed again
_LONG_REDUCTION = 1 << 15


def _row_length(compute: Compute) -> int:
    return prod(axis.extent for axis in compute.reduce_axes)


class SplitLongReduction:
    """Too few results to fill the machine: reduce parts of each row in parallel, then combine them."""

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute, target = sch.get(block).compute, sch.state.target
        units = target.gpu.multiprocessors if target.is_triton else 4 * target.cpu.threads
        length, shortest, smallest_part = _row_length(compute), _LONG_REDUCTION, _TRITON_TILE
        if target.is_triton and not _runs_along_memory(compute):  # a program needs many rows to read whole lines
            units, shortest, smallest_part = 2 * units * _ACROSS, 8 * _ACROSS, _ACROSS
        if length < shortest or compute.points // length >= units or as_contraction(compute):
            return [sch]
        split = sch.copy()
        loop_of = loops_by_axis(split, block)
        loops = [loop_of[axis] for axis in by_stride(compute.reduce_axes, largest_load(compute))]
        put_in_order(split, block, loops)
        outer, inner = merge_trailing(split, block, loops)
        parts = next((loop for loop in outer if extent(split, loop) > 1), None)
        if parts is None:
            size = next_power_of_two(max(smallest_part, compute.points // (4 * units)))
            parts, _ = split.split(inner, [None, size])
        split.rfactor(parts, 0)
        return [split, sch]


class FuseRows:
    """Put a reduction, and all that follows it row by row, under one loop over rows."""

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute = sch.get(block).compute
        if not compute.reducer:
            return [sch]
        if not sch.state.target.is_triton:
            work = _most_points_from(sch.state, sch.get(block))
            return [_fuse_rows(sch.copy(), block, threaded, "whole") for threaded in threading_choices(sch, work)]
        length = _row_length(compute)
        fits = prod(next_power_of_two(axis.extent) for axis in compute.reduce_axes) <= _TRITON_WHOLE_ROW
        forms = ["whole"] * fits + ["looped"] * (length > 256 or not fits)
        if not _runs_along_memory(compute):
            forms.reverse()
        spaces = [_fuse_rows(sch.copy(), block, True, form) for form in forms]
        if not fits and compute.reducer in ("max", "maxnum") and compute.axes:
            with suppress(ScheduleError):  # one pass for a maximum and the sums of exponentials under it
                spaces.insert(0, _fuse_rows(sch.copy(), block, True, "rolling"))
        return spaces


def _most_points_from(nest: Nest, block: Block) -> int:
    reached = [block]
    for other in nest.blocks:
        reached += [other] * any(earlier.output in other.compute.reads for earlier in reached)
    return max(other.compute.points for other in reached)


def _runs_along_memory(compute: Compute) -> bool:
    """Whether the elements of a row are closer together than the rows are."""
    return (
        by_stride(compute.all_axes, largest_load(compute))[-1:] != by_stride(compute.axes, largest_load(compute))[-1:]
    )


def _fuse_rows(sch: Schedule, block: BlockRV, threaded: bool, form: str) -> Schedule:
    compute, target, looped = sch.get(block).compute, sch.state.target, form != "whole"
    along, length = _runs_along_memory(compute), _row_length(compute)
    loop_of, source = loops_by_axis(sch, block), largest_load(compute)
    spatial = [loop_of[axis] for axis in by_stride(compute.axes, source)]
    reducing = [loop_of[axis] for axis in by_stride(compute.reduce_axes, source)]
    if spatial + reducing:
        put_in_order(sch, block, spatial + reducing)

    members, height, width = [(block, reducing)], 1, None
    if spatial:
        if looped or (not target.is_triton and length * (1 if along else 64) > _CPU_KEPT_ELEMENTS):
            _inline_row_sized_blocks(sch, compute)
        outer, rows = merge_trailing(sch, block, spatial)
        heights, height = _row_tiles(sch, extent(sch, rows), length, along, looped)
        rows, row_tile = sch.split(rows, [None, choose(sch, heights, height)])
        is_tile = target.is_triton or not along
        if is_tile:
            sch.vectorize(row_tile)
        if threaded:
            parallelize(sch, [*outer, rows])
        home = rows if is_tile else row_tile
        if form == "rolling":
            width, members = _row_width(sch, length, height), []
            _roll_sums(sch, block, reducing, width)
        placed = attach_consumers(sch, home, lambda other: not as_contraction(other.compute))
        placed += _attach_producers(sch, home)
        for other in placed:
            members.append((other, [loop for loop in loops_below(sch, other, home) if sch.get(loop).kind == "serial"]))

    if target.is_triton:
        width = width or _row_width(sch, length, height) if looped else None
        elements = height * (_TRITON_TILE // height if looped else next_power_of_two(length))
        for member, loops in members:
            _tile_row(sch, member, loops, width)
        if looped:  # a whole row is loaded once for all its readers, as long as they load it alike
            _hint_eviction(sch, block)
        sch.annotate(block, "num_warps", choose(sch, warp_counts(sch, 1, 32), min(8, max(1, elements // 512))))
    elif along:
        lanes = target.cpu.lanes
        width = choose(sch, [lanes * count for count in (1, 2, 4) if count == 1 or lanes * count <= length], 4 * lanes)
        for member, loops in members:
            if not _tile_across(sch, member, loops):
                _tile_row(sch, member, loops, width if sch.get(member).compute.reducer else None, innermost_only=True)
    return sch


def _tile_across(sch: Schedule, block: BlockRV, loops: list[LoopRV]) -> bool:
    """Vectorize the results of a row that weighs the rows of a matrix, as one query does attention's values."""
    node = sch.get(block)
    reducing = [loop for loop in loops if sch.get(loop).var in node.reduce_vars]
    spatial = [loop for loop in loops if loop not in reducing and extent(sch, loop) > 1]
    if not reducing or not spatial or _runs_along_memory(node.compute):
        return False
    tiles, lanes = sch.split(spatial[-1], [None, min(extent(sch, spatial[-1]), 4 * sch.state.target.cpu.lanes)])
    sch.reorder(tiles, *reducing, lanes)
    sch.vectorize(lanes)
    return True


def _row_width(sch: Schedule, length: int, height: int) -> object:
    return choose(sch, powers_of_two(16, _TRITON_WHOLE_ROW, length), _TRITON_TILE // height)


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
    for reader in readers if source in sch.state.program.inputs else ():
        hint = "evict_first" if reader is readers[-1] else "evict_last"
        likely = hint if len(readers) > 1 else "default"
        sch.annotate(sch.get_block(reader.name), "eviction_policy", choose(sch, ["default", hint], likely))


def _row_tiles(sch: Schedule, rows: int, length: int, along: bool, looped: bool) -> tuple[list[int], int]:
    """The candidates for the number of rows in a tile, and the likely best."""
    target = sch.state.target
    if not target.is_triton:
        lanes = target.cpu.lanes
        heights = powers_of_two(1, 16, rows) if along else [min(rows, lanes * count) for count in (1, 2, 4, 8)]
        return heights, 1 if along else min(rows, 4 * lanes)
    heights = powers_of_two(1, 256 if along else _TRITON_TILE, rows)
    guess = (
        max(1, 512 // next_power_of_two(length)) if along else max(_ACROSS, _TRITON_TILE // next_power_of_two(length))
    )
    return heights, min(heights[-1], guess if looped else min(guess, max(1, _TRITON_WHOLE_ROW // length)))


def _inline_row_sized_blocks(sch: Schedule, reduction: Compute) -> None:
    for other in reversed(sch.state.blocks):
        if is_untouched(other) and other.compute.points == reduction.points:
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(other.name))


def _attach_producers(sch: Schedule, loop: LoopRV) -> list[BlockRV]:
    attached = []
    for other in reversed(sch.state.blocks):
        if is_untouched(other) and not other.compute.reducer:
            handle = sch.get_block(other.name)
            with suppress(ScheduleError):
                sch.compute_at(handle, loop)
                attached.append(handle)
    return attached


def _tile_row(sch: Schedule, block: BlockRV, loops: list[LoopRV], width: object, innermost_only: bool = False) -> None:
    """Vectorize one block's own loops along the row: whole, or in pieces of `width`."""
    node = sch.get(block)
    wanted = [loop for loop in loops if sch.get(loop).var in node.reduce_vars] or loops
    if all(extent(sch, loop) == 1 for loop in wanted):
        return
    if sch.state.target.is_triton and width is None and prod(extent(sch, loop) for loop in loops) <= _TRITON_WHOLE_ROW:
        for loop in (loop for loop in loops if loop not in wanted):  # a row of short reductions
            sch.vectorize(loop)
    outer, inner = merge_trailing(sch, block, wanted)
    if width is not None:
        step, inner = sch.split(inner, [None, width])
        if sch.state.target.is_triton:
            sch.annotate(step, "peel", 1)
    for loop in [inner] if width is not None or innermost_only else [*outer, inner]:
        sch.vectorize(loop)
