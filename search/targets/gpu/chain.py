"""Attention and other chains of products in Triton: each block of a panel is one tile."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction, is_product, written_factors
from torch_autosched.lowering.ir.expr import Load, free_vars, loads, substitute
from torch_autosched.lowering.ir.index import Var, ceil_div, next_power_of_two
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.sampling import divisors
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.chain import (
    feeds_product,
    fuse_chain,
    has_maximum,
    rolling_choices,
    row_loop,
    rows_and_columns,
)
from torch_autosched.search.rules.contraction import fastest_instruction
from torch_autosched.search.rules.steps import TileSizes, choose, extent, parallelize, powers_of_two
from torch_autosched.search.rules.traits import is_untouched
from torch_autosched.search.targets.gpu.estimate import WARP_GROUP_ROWS
from torch_autosched.search.targets.gpu.steps import TMA_POINTS, finish_kernel, make_tile, offer_tma_loads, warp_counts

_STEP = 64  # columns for each rolling update
_SIDE_WITHOUT_A_DOT = 8
_LONGEST_TILE = 256  # the longest reduction, or row of the last result, that is held as one tile
_MASKED_FIRST = 2  # as the value of `peel`. In the other order ptxas waits after each wgmma.


class _Group(NamedTuple):
    axis: Var
    size: int


class _Form(NamedTuple):
    is_rolling: bool
    parts: int
    group: _Group | None  # of heads, which become the rows of one dot


class FuseChain:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node = sch.get(block)
        axes = rows_and_columns(node.compute) or _single_row_and_columns(node.compute)
        if not axes or not feeds_product(sch.state, node):
            return [sch]
        rows, columns = axes
        start = _with_copies_inlined(sch.copy())
        group = _group_of_heads(start.get(block).compute, rows, columns)
        # Where panels are too few to fill the GPU, as in decoding, programs share out the columns too.
        height = rows.extent * group.size if group else min(rows.extent, WARP_GROUP_ROWS)
        panels = ceil_div(node.output.span // columns.extent, height)
        parts = min(2 * gpu_of(sch.state.target).multiprocessors // panels, columns.extent // (2 * _STEP))
        forms = [_Form(is_rolling, 1, group) for is_rolling in rolling_choices(columns, _LONGEST_TILE, _STEP)]
        if parts > 1 and has_maximum(sch.state, node):
            forms.append(_Form(True, parts, group))
        spaces = []
        for form in forms:
            for variant in dict.fromkeys([form, form._replace(group=None)]):
                with suppress(ScheduleError):
                    spaces.append(_build(start.copy(), block, rows, columns, variant))
                    break
        return spaces or [sch]


def _with_copies_inlined(sch: Schedule) -> Schedule:
    """Only then does it show that several heads read the same keys, or that a factor is the same in each column."""
    for block in filter(is_untouched, sch.state.blocks):
        compute, reads_inputs = block.compute, set(block.compute.reads) <= set(sch.state.program.inputs)
        if reads_inputs and (isinstance(compute.body, Load) or _is_expanded(compute)):
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(block.name))
    return sch


def _is_expanded(compute: Compute) -> bool:
    moving = {var for load in compute.loads for var in load.offset.vars}
    is_idle = (axis.extent > 1 and axis in free_vars(compute.body) - moving for axis in compute.axes)
    return not compute.reducer and any(is_idle)


def _group_of_heads(compute: Compute, rows: Var, columns: Var) -> _Group | None:
    """If a few neighbouring heads share their keys, and have together too few rows to fill a tile."""
    keys = next((factor for factor in written_factors(compute.body) or () if columns in free_vars(factor)), None)
    if keys is None:  # a product of integers
        return None
    for axis in (axis for axis in compute.axes if axis not in (rows, columns)):
        for size in reversed(divisors(axis.extent)[1:]):
            group, member = Var("#group", axis.extent // size), Var("#member", size)
            shared = substitute(keys, {axis: group.index * size + member.index})
            is_shared = not any(member in load.offset.vars for load in loads(shared))
            if is_shared and size * rows.extent <= WARP_GROUP_ROWS:
                return _Group(axis, size)
    return None


def _single_row_and_columns(compute: Compute) -> tuple[Var, Var] | None:
    """One query reuses no key, so its product is no contraction. Its chain is fused all the same."""
    if as_contraction(compute) or not is_product(compute) or len(compute.axes) < 2:
        return None
    *_, rows, columns = compute.axes
    return (rows, columns) if rows.extent == 1 < columns.extent else None


def _build(sch: Schedule, block: BlockRV, rows: Var, columns: Var, form: _Form) -> Schedule:
    heights = TileSizes(powers_of_two(16, 128, rows.extent) if rows.extent > 1 else [1], 128)
    steps = TileSizes(powers_of_two(16, 128, columns.extent), _STEP) if form.is_rolling else None
    if rows.extent > 1 and not fastest_instruction(sch, block):  # a program then holds all of a step's products at once
        heights = TileSizes(powers_of_two(2, 16, rows.extent), _SIDE_WITHOUT_A_DOT)
        steps = steps and TileSizes(powers_of_two(4, 16, columns.extent), _SIDE_WITHOUT_A_DOT)
    if form.group:
        heights = TileSizes([form.group.size * rows.extent], 1)
    chain = fuse_chain(sch, block, rows, columns, heights, steps, form.parts, form.group and form.group.axis)
    for member in chain.members:
        _tile_member(sch, member, chain.own_loops(sch, member), chain.panel)
    parallelize(sch, chain.grid)
    _pipeline(sch, chain.products, chain.grid[-1], chain.step)
    return sch


def _pipeline(sch: Schedule, products: list[BlockRV], program: LoopRV, step: LoopRV | None) -> None:
    first, gpu = sch.get(products[0]).compute, gpu_of(sch.state.target)
    if step:
        for product in products:
            node = sch.get(product)
            for position, load in enumerate(node.compute.loads):
                if sch.get(step).var not in load.substitute(node.bindings).vars:
                    sch.compute_at(sch.cache_read(product, position, "local"), program)
        sch.annotate(step, "peel", _MASKED_FIRST)
        if sch.get(products[0]).intrinsic:
            for product in products:
                offer_tma_loads(sch, product, first.points >= TMA_POINTS)
    if _joined_an_earlier_chain(sch, products[0]):
        return
    is_wide = as_contraction(first) and first.reduce_axes[-1].extent > 64
    sch.annotate(products[0], "num_warps", choose(sch, warp_counts(sch, 2, 8), 8 if is_wide else 4))
    sch.annotate(products[0], "num_stages", choose(sch, [1, 2, 3, 4], 1 if gpu.is_amd else 3))
    finish_kernel(sch, products[0])


def _joined_an_earlier_chain(sch: Schedule, product: BlockRV) -> bool:
    """As attention's two gradient chains can. One's last programs then run beside the other's first."""
    for other in sch.state.blocks:
        if is_product(other.compute) and "num_warps" in other.annotations:
            with suppress(ScheduleError):
                sch.join_launch(product, sch.get_block(other.name))
                return True
    return False


def _tile_member(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> None:
    if any(next_power_of_two(extent(sch, loop)) > _LONGEST_TILE for loop in own):
        raise ScheduleError(f"{sch.get(block)} is too large for one tile")
    with suppress(ScheduleError):  # a single row has no loop
        rows = row_loop(sch, block, own, panel)
        if own[0] is not rows:
            own = [rows, *(loop for loop in own if loop is not rows)]
            sch.reorder(*own)
    make_tile(sch, block, own)
