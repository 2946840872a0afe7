"""Reductions in Triton: a program takes a tile of rows through a reduction and all that follows it."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from math import prod

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, blocks_under, kernel_of
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.columns import attach_sums_beside
from torch_autosched.search.rules.rows import (
    Member,
    attach_row_by_row,
    inline_row_sized_blocks,
    row_count,
    row_length,
    rows_outermost,
    runs_along_memory,
)
from torch_autosched.search.rules.steps import (
    TileSizes,
    attach_consumers,
    choose,
    extent,
    loops_below,
    loops_by_axis,
    merge_trailing,
    parallelize,
    powers_of_two,
    put_in_order,
)
from torch_autosched.search.rules.traits import ancestors, by_stride, is_untouched, largest_load
from torch_autosched.search.targets.gpu.steps import finish_kernel, joined_a_neighbour, warp_counts

_LONGEST_WHOLE_ROW = 8192  # that is held as one tile
_SHORTEST_LOOPED_ROW = 256  # a shorter one is always held whole
_TILE = 2048  # elements
_ELEMENTS_PER_WARP = 512
ACROSS = 64  # rows of a tile, where rows are closer together than their elements
_FEWEST_ACROSS = 8  # with fewer, most of each piece of memory that the tile fetches belongs to other programs


class _Form(Enum):
    WHOLE = auto()  # a row is loaded once, and stays in registers
    LOOPED = auto()  # each block loops along the row
    ROLLING = auto()  # one loop serves a maximum and the sums of exponentials under it


class FuseRows:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        compute = sch.get(block).compute
        if not compute.reducer:
            return [sch]
        fits = _fits_whole(sch.state, sch.get(block))
        forms = [_Form.WHOLE] if fits else []
        if row_length(compute) > _SHORTEST_LOOPED_ROW or not fits:
            forms.append(_Form.LOOPED)
        if not runs_along_memory(compute):
            forms.reverse()
        spaces = [_led_or_not(sch, block, form) for form in forms]
        if not fits and compute.reducer in ("max", "maxnum") and compute.axes:
            with suppress(ScheduleError):
                spaces.insert(0, _build(sch.copy(), block, _Form.ROLLING))
        return spaces


def _fits_whole(nest: Nest, block: Block) -> bool:
    length = prod(next_power_of_two(axis.extent) for axis in block.compute.reduce_axes)
    if (rows := _fewest_rows(nest, block)) > 1:
        length = rows * max(length, _most_work_for_a_row(nest, block))
    return length <= _LONGEST_WHOLE_ROW


def _fewest_rows(nest: Nest, block: Block) -> int:
    """Of a tile. Rows that lie across memory are read well only side by side, unless each has a run of its own."""
    if runs_along_memory(block.compute):
        return 1
    rows, heaviest = row_count(block.compute), _heaviest_reduction(nest, block)
    run = prod(axis.extent for axis in by_stride(heaviest.axes, largest_load(heaviest))[-1:])
    return 1 if row_count(heaviest) == rows * run else min(_FEWEST_ACROSS, next_power_of_two(rows))


def _led_or_not(sch: Schedule, block: BlockRV, form: _Form) -> Schedule:
    with suppress(ScheduleError):
        return _build(sch.copy(), block, form, may_follow=True)
    return _build(sch.copy(), block, form)


def _build(sch: Schedule, block: BlockRV, form: _Form, may_follow: bool = False) -> Schedule:
    compute, is_looped = sch.get(block).compute, form is not _Form.WHOLE
    leader, spatial, reducing = (may_follow and _stored_source(sch, block)) or (block, *rows_outermost(sch, block))
    members, length, height, width = [Member(leader, reducing)], row_length(compute), 1, None
    heaviest, fewest = _most_work_for_a_row(sch.state, sch.get(block)), _fewest_rows(sch.state, sch.get(block))
    if spatial:
        if is_looped:
            inline_row_sized_blocks(sch, compute)
        outer, rows = merge_trailing(sch, leader, spatial)
        heights, height = _tile_heights(compute, extent(sch, rows), fewest, is_looped)
        if heaviest > length:
            height = min(height, max(1, _TILE // heaviest))
        rows, row_tile = sch.split(rows, [None, choose(sch, heights, height)])
        sch.vectorize(row_tile)
        parallelize(sch, [*outer, rows])
        if form is _Form.ROLLING:
            width, members = _row_width(sch, length, height), []
            _roll_sums(sch, block, reducing, width)
        elif leader is block:
            members += attach_sums_beside(sch, block, rows)
        members += attach_row_by_row(sch, rows)
        if kernel_of(sch.get(block)) is not kernel_of(sch.get(leader)):
            raise ScheduleError(f"{sch.get(block)} cannot follow {sch.get(leader)}")
    elif any(not other.compute.axes for other in sch.state.consumers(sch.get(block))):
        members += _attach_scalars(sch, sch.add_unit_loop(block))

    if is_looped and width is None:
        width = _row_width(sch, length, height)
    for member in members:
        _tile_row(sch, member, width)
    if is_looped:  # a whole row is loaded once for all its readers, as long as they load it alike
        _hint_eviction(sch, block)
    elements = height * (_TILE // height if is_looped else next_power_of_two(heaviest))
    # A thread's 128 bits hold twice as many 4-bit weights.
    warps = min(8, max(1, elements // (_ELEMENTS_PER_WARP * (2 if "shr" in compute.operations else 1))))
    if not joined_a_neighbour(sch, block):
        sch.annotate(block, "num_warps", choose(sch, warp_counts(sch, 1, 32), warps))
        finish_kernel(sch, block)
    return sch


def rows_in_bands(sch: Schedule, block: BlockRV, height: object) -> LoopRV:
    """Each program takes `height` whole rows, a few at a time. Returns its loop, and leaves its warps open."""
    spatial, reducing = rows_outermost(sch, block)
    outer, rows = merge_trailing(sch, block, spatial)
    if not _fits_whole(sch.state, sch.get(block)):
        raise ScheduleError(f"a row of {sch.get(block)} is too long for one tile")
    band, row = sch.split(sch.fuse(*outer, rows) if outer else rows, [None, height])
    together = min(extent(sch, row), max(1, 2 * _TILE // next_power_of_two(row_length(sch.get(block).compute))))
    step, row_tile = sch.split(row, [None, together])
    sch.vectorize(row_tile)
    sch.parallel(band)
    members = [Member(block, reducing), *attach_sums_beside(sch, block, step), *attach_row_by_row(sch, step)]
    for member in members:
        _tile_row(sch, member, None)
    return band


def _stored_source(sch: Schedule, block: BlockRV) -> tuple[BlockRV, list[LoopRV], list[LoopRV]] | None:
    """Where the rows are an output too, as a residual is before its norm, their block leads the kernel.

    Returns it, with its loops over rows and those along a row.
    """
    nest, compute = sch.state, sch.get(block).compute
    load = largest_load(compute)
    source = next((other for other in nest.producers(sch.get(block)) if other.output == load.buffer), None)
    if source is None or source.compute.reducer or not is_untouched(source):
        return None
    axis_of = {index.as_var: axis for index, axis in zip(load.indices, source.compute.axes) if axis.extent > 1}
    moving = [axis for axis in by_stride(compute.all_axes, load) if axis.extent > 1]
    is_plain = set(axis_of) == set(moving) and all(ours.extent == axis_of[ours].extent for ours in moving)
    if source.output not in nest.program.outputs or not is_plain or set(moving).isdisjoint(compute.axes):
        return None
    leader = sch.get_block(source.name)
    loop_of = loops_by_axis(sch, leader)
    units = [loop for axis, loop in loop_of.items() if axis.extent == 1]
    spatial, along = (
        [loop_of[axis_of[a]] for a in moving if a in axes] for axes in (compute.axes, compute.reduce_axes)
    )
    put_in_order(sch, leader, units + spatial + along)
    return leader, units + spatial, along


def _attach_scalars(sch: Schedule, home: LoopRV) -> list[Member]:
    """One program finishes a loss: the arithmetic on its total, and other totals that this needs, such as a count."""
    nest, members = sch.state, []
    (total,) = blocks_under(sch.get(home))
    for other in nest.blocks:
        is_alike = other.compute.reducer and not other.compute.axes and other.compute.points == total.compute.points
        if is_alike and is_untouched(other):
            with suppress(ScheduleError):
                sch.compute_with(block := sch.get_block(other.name), home)
                members.append(Member(block, loops_below(sch, block, home)))
    attach_consumers(sch, home, lambda other: not other.compute.all_axes)
    return members


def _most_work_for_a_row(nest: Nest, block: Block) -> int:
    return _heaviest_reduction(nest, block).points // row_count(block.compute)


def _heaviest_reduction(nest: Nest, block: Block) -> Compute:
    """It, or one that follows it. Where attention's parts are combined, each weight serves a whole head."""
    followers = (
        b.compute for b in nest.blocks if b.compute.reducer and is_untouched(b) and block in ancestors(nest, b)
    )
    others = (compute for compute in followers if not as_contraction(compute))
    return max([block.compute, *others], key=lambda compute: compute.points)


def _tile_heights(compute: Compute, rows: int, fewest: int, is_looped: bool) -> TileSizes:
    length = row_length(compute)
    if runs_along_memory(compute):
        heights, guess = powers_of_two(1, 256, rows), max(1, _ELEMENTS_PER_WARP // next_power_of_two(length))
    else:
        heights = powers_of_two(min(fewest, next_power_of_two(rows)), _TILE, rows)
        guess = max(ACROSS, _TILE // next_power_of_two(length))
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
