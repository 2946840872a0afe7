"""Reductions with too few results to fill a GPU: programs take parts of each row, and a later kernel combines those.

A part is read once for all of a softmax's or a norm's statistics.
"""

from contextlib import suppress
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import Var, ceil_div, next_power_of_two
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.columns import add_deviations, deviations, large_readers
from torch_autosched.search.rules.rows import (
    LONG_ROW,
    SMALLEST_PART,
    inline_row_sized_blocks,
    row_count,
    row_length,
    rows_outermost,
    runs_along_memory,
    with_rows_split,
)
from torch_autosched.search.rules.steps import choose, extent, loops_by_axis, parallelize, powers_of_two
from torch_autosched.search.rules.traits import by_stride, is_untouched, largest_load
from torch_autosched.search.targets.gpu.columns import in_bands
from torch_autosched.search.targets.gpu.elementwise import tile_elementwise
from torch_autosched.search.targets.gpu.rows import ACROSS
from torch_autosched.search.targets.gpu.steps import finish_kernel, pull_in_statistics, warp_counts

_SHORT_RUN = 64  # terms that lie side by side, such as a group's channels; fewer do not fill a tile's lanes
_FEWEST_PIXELS = 8 * ACROSS
_PIXELS_IN_A_PART = 256  # with fewer, the parts' statistics would be a notable share of the bytes
_TILE = 4096  # elements


class SplitLongRows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute, units = sch.get(block).compute, gpu_of(sch.state.target).multiprocessors
        if not compute.reducer or as_contraction(compute):
            return [sch]
        if banded := in_bands(sch, block):
            return banded
        in_one_pass = []
        with suppress(ScheduleError):
            if (layout := _channels_last(compute)) and (layout.run or deviations(sch.state, compute)):
                in_one_pass += _over_pixels(sch.copy(), block, layout)
            elif runs_along_memory(compute) and row_length(compute) >= LONG_ROW and row_count(compute) < units:
                in_one_pass += _along_rows(sch.copy(), block)
        if in_one_pass:
            return [*in_one_pass, sch] if runs_along_memory(compute) and not layout else in_one_pass
        if runs_along_memory(compute):
            return with_rows_split(sch, block, units, LONG_ROW, SMALLEST_PART)
        # A program needs many rows to read whole cache lines.
        return with_rows_split(sch, block, enough_rows=2 * units * ACROSS, shortest=8 * ACROSS, smallest_part=ACROSS)


class _Layout(NamedTuple):
    """A reduction's axes as they lie in memory. `pixels` and `run` are reduced, and the others are not."""

    batch: list[Var]
    pixels: list[Var]
    channels: Var
    run: Var | None


def _channels_last(compute: Compute) -> _Layout | None:
    source = largest_load(compute)
    axes = [axis for axis in by_stride(compute.all_axes, source) if axis.extent > 1]
    run = axes.pop() if axes and axes[-1] in compute.reduce_axes else None
    if compute.reducer != "add" or not axes or axes[-1] in compute.reduce_axes:
        return None
    channels, pixels = axes.pop(), [axis for axis in axes if axis in compute.reduce_axes]
    if prod(axis.extent for axis in pixels) < _FEWEST_PIXELS:
        return None
    if run and (
        run.extent >= _SHORT_RUN or (source.offset.stride(run), source.offset.stride(channels)) != (1, run.extent)
    ):
        return None
    return _Layout([axis for axis in compute.axes if axis is not channels], pixels, channels, run)


def _over_pixels(sch: Schedule, block: BlockRV, layout: _Layout) -> list[Schedule]:
    """A tile is pixels by channels. The channels of a group stay apart until the parts are combined."""
    compute, loop_of = sch.get(block).compute, loops_by_axis(sch, block)
    units, lanes = gpu_of(sch.state.target).multiprocessors, layout.channels.extent * (layout.run or _ONE).extent
    batch, channels, run = (
        [loop_of[axis] for axis in layout.batch],
        loop_of[layout.channels],
        loop_of.get(layout.run or _ONE),
    )
    ones = [loop_of[axis] for axis in compute.reduce_axes if axis.extent == 1]
    pixels = [*ones, *(loop_of[axis] for axis in layout.pixels)]
    sch.reorder(*batch, channels, *pixels, *filter(None, [run]))
    pixel = sch.fuse(*pixels)
    columns = prod(extent(sch, loop) for loop in batch) * ceil_div(lanes, ACROSS)
    wanted = min(_PIXELS_IN_A_PART, extent(sch, pixel) * columns // units)
    wanted = max(wanted, extent(sch, pixel) * columns // (8 * units))
    height = choose(sch, [16, 32, 64, 128], _TILE // ACROSS)
    steps = choose(sch, powers_of_two(1, 64), wanted * ACROSS // _TILE)
    part, step, row = sch.split(pixel, [None, steps, height])
    if run:
        sch.reorder(part, run, step, row)
        partial = sch.rfactor(kept := sch.fuse(part, run), -1)
        part, run = sch.split(kept, [None, (layout.run or _ONE).extent])
        sch.reorder(part, channels, run)
        channels = sch.fuse(channels, run)
    else:
        partial = sch.rfactor(part, 0)
        sch.reorder(part, channels)
    column, lane = sch.split(channels, [None, choose(sch, powers_of_two(16, 256, lanes), ACROSS)])
    sch.reorder(step, row, lane)
    for loop in (row, lane):
        sch.vectorize(loop)
    parallelize(sch, [*batch, part, column])
    add_deviations(sch, partial, compute, column)
    sch.annotate(partial, "num_warps", choose(sch, warp_counts(sch, 2, 16), 8))
    _tile_the_readers(sch, compute)
    return [sch]


def _along_rows(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """Only where a second statistic follows, or a step over the whole row."""
    nest, compute = sch.state, sch.get(block).compute
    inline_row_sized_blocks(sch, compute)
    compute = sch.get(block).compute
    sums = [
        b for b in nest.blocks if b.compute.reducer == "add" and is_untouched(b) and b.compute.points == compute.points
    ]
    rolls = compute.reducer != "add" and bool(sums)
    if not rolls and not deviations(nest, compute):
        return []
    rows, reducing = rows_outermost(sch, block)
    size = next_power_of_two(max(SMALLEST_PART // 2, compute.points // (4 * gpu_of(nest.target).multiprocessors)))
    size //= 1 + (row_count(compute) * row_length(compute) < size * gpu_of(nest.target).multiprocessors)
    width = choose(sch, powers_of_two(256, _TILE), min(size, _TILE))
    part, step, lane = sch.split(sch.fuse(*reducing), [None, choose(sch, powers_of_two(1, 16), size // _TILE), width])
    partial = sch.rfactor(part, -1)
    sch.vectorize(lane)
    parallelize(sch, [*rows, part])
    if rolls:
        sch.rolling_update(sch.get_block(sums[0].name), step)
    else:
        add_deviations(sch, partial, compute, part)
    sch.annotate(partial, "num_warps", choose(sch, warp_counts(sch, 2, 16), 4))
    finish_kernel(sch, partial)
    for program in _tile_the_readers(sch, compute)[:1]:
        pull_in_statistics(sch, program)
    return [sch]


def _tile_the_readers(sch: Schedule, reduction: Compute) -> list[LoopRV]:
    return [tile_elementwise(sch, reader) for reader in large_readers(sch, reduction.name, reduction.points)]


_ONE = Var("#none", 1)
