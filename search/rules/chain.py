"""Contractions that feed each other row by row, as the two products of attention do.

One thread or program takes a panel of rows through every block. Where a maximum lies between the products, it
can step along the columns with `rolling_update`, and so never holds a whole row. With none it simply steps.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction, is_product
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, blocks_under
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import (
    TileSizes,
    attach_consumers,
    choose,
    extent,
    loops_below,
    loops_by_axis,
    powers_of_two,
    put_in_order,
)
from torch_autosched.search.rules.traits import ancestors, is_untouched


@dataclass(frozen=True)
class Chain:
    """`grid` is `batch`, then `panel`, then any loop over parts of the columns. `step` is the loop that rolls."""

    batch: list[LoopRV]
    panel: LoopRV
    grid: list[LoopRV]
    step: LoopRV | None
    members: list[BlockRV]
    products: list[BlockRV]

    def own_loops(self, sch: Schedule, member: BlockRV) -> list[LoopRV]:
        loops = loops_below(sch, member, self.grid[-1])
        return [loop for loop in loops if not self.step or sch.get(loop) is not sch.get(self.step)]


def rows_and_columns(compute: Compute) -> tuple[Var, Var] | None:
    shape = as_contraction(compute) if is_product(compute) else None
    return (shape.rows[-1], shape.columns[-1]) if shape and shape.is_as_written else None


def rolling_choices(columns: Var, longest_whole: int, step: int) -> list[bool]:
    """Whether to roll, the likelier first."""
    choices = []
    if columns.extent <= longest_whole:
        choices.append(False)
    if columns.extent > step:
        choices.append(True)
    return choices[::-1] if columns.extent > 2 * step else choices


def fuse_chain(
    sch: Schedule,
    block: BlockRV,
    rows: Var,
    columns: Var,
    heights: TileSizes,
    steps: TileSizes | None,
    parts: int = 1,
    heads: Var | None = None,
) -> Chain:
    """Put the chain that starts at `block` under one loop over panels. With `steps` it rolls, in about so many `parts`.

    With `heads`, a panel has the rows of several of those. Raises ScheduleError if the blocks cannot be fused.
    """
    loop_of = loops_by_axis(sch, block)
    batch = [loop_of[axis] for axis in sch.get(block).compute.axes if axis not in (rows, columns, heads)]
    if heads:
        put_in_order(sch, block, [*batch, loop_of[heads], loop_of[rows]])
        loop_of[rows] = sch.fuse(loop_of[heads], loop_of[rows])
    panel, row = sch.split(loop_of[rows], [None, choose(sch, *heights)])
    grid, step = [*batch, panel], None
    if steps:
        step, column = sch.split(loop_of[columns], [None, choose(sch, *steps)])
        if parts > 1:
            part, step = sch.split(step, [choose(sch, powers_of_two(2, 64, extent(sch, step)), parts), None])
            grid.append(part)
        sch.reorder(*grid, step, column, row)
        _attach_twins(sch, block, step)
        attach_consumers(sch, step, lambda other: other.compute.reducer != "add")
        if has_maximum(sch.state, sch.get(block)):
            _roll_sums(sch, step, grid[-1] if parts > 1 else None)
        else:
            for total in attach_consumers(sch, step, lambda other: is_product(other.compute)):
                sch.decompose_reduction(total, step)
    else:
        sch.reorder(*batch, panel, loop_of[columns], row)
        _attach_twins(sch, block, panel)
    if parts == 1:
        attach_consumers(sch, panel, lambda _: True, is_grid=not has_maximum(sch.state, sch.get(block)))

    members = [sch.get_block(member.name) for member in blocks_under(sch.get(panel))]
    products = [member for member in members if is_product(sch.get(member).compute)]
    if len(products) < 2:
        raise ScheduleError("the second contraction cannot follow the first")
    return Chain(batch, panel, grid, step, members, products)


def _attach_twins(sch: Schedule, block: BlockRV, loop: LoopRV) -> None:
    """Other products that a step combines with this one, element by element, as in attention's gradients."""
    nest, first = sch.state, sch.get(block)
    steps = [other for other in nest.blocks if first in ancestors(nest, other) and not other.compute.reducer]
    for other in dict.fromkeys(producer for step in steps for producer in nest.producers(step)):
        is_alike = other.output.shape == first.output.shape and first not in ancestors(nest, other)
        if is_alike and is_product(other.compute) and is_untouched(other):
            sch.compute_with(sch.get_block(other.name), loop)


def _roll_sums(sch: Schedule, step: LoopRV, part: LoopRV | None) -> None:
    if part:
        sch.rfactor(part, 0)
    for other in sch.state.blocks:
        if other.compute.reducer == "add" and is_untouched(other):
            sch.rolling_update(sch.get_block(other.name), step)


def has_maximum(nest: Nest, block: Block) -> bool:
    return any(user.compute.reducer in ("max", "maxnum") or has_maximum(nest, user) for user in nest.consumers(block))


def feeds_product(nest: Nest, block: Block) -> bool:
    return any(is_product(user.compute) or feeds_product(nest, user) for user in nest.consumers(block))


def row_loop(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> LoopRV:
    indices = [index for index in sch.get(block).bindings.values() if sch.get(panel).var in index.vars]
    if found := [loop for loop in own if any(sch.get(loop).var in index.vars for index in indices)]:
        return found[0]
    raise ScheduleError(f"{sch.get(block)} does not follow the panel's rows")
