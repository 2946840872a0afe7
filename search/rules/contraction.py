"""The three loops of a matrix product, found in whatever is shaped like one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch_autosched.lowering.ir.contraction import as_contraction, operands_of_product
from torch_autosched.lowering.ir.intrinsic import Intrinsic, can_sum_in
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import loops_by_axis, merge_trailing, put_in_order
from torch_autosched.search.rules.traits import by_stride, largest_load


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


class Depth(NamedTuple):
    """The reducing loop to tile, with those outside it and those inside it."""

    outer: list[LoopRV]
    k: LoopRV
    inner: list[LoopRV]


def matmul_loops(
    sch: Schedule, block: BlockRV, choose_depth: Callable[[Schedule, list[LoopRV]], Depth]
) -> MatmulLoops | None:
    """Put the block's loops in that order, if it is a contraction. `choose_depth` gets the reducing loops."""
    compute = sch.get(block).compute
    shape = as_contraction(compute)
    if shape is None:
        return None
    if not shape.is_as_written:
        sch.regroup(block)
        compute = sch.get(block).compute
    loop_of = loops_by_axis(sch, block)
    batch = [loop_of[axis] for axis in shape.batch]
    rows = [loop_of[axis] for axis in by_stride(shape.rows, compute.store)]
    columns = [loop_of[axis] for axis in by_stride(shape.columns, compute.store)]
    reducing = [loop_of[axis] for axis in by_stride(compute.reduce_axes, largest_load(compute))]
    put_in_order(sch, block, batch + rows + columns + reducing)

    # Three loops remain to be tiled. Axes that cannot join them act as batch, or as further reductions.
    more_rows, m = merge_trailing(sch, block, rows, only_store=True)
    more_columns, n = merge_trailing(sch, block, columns, only_store=True)
    depth = choose_depth(sch, _merged(sch, block, reducing))
    loops = MatmulLoops(block, batch + more_rows + more_columns, m, n, depth.outer, depth.k, depth.inner)
    put_in_order(sch, block, [*loops.batch, m, n, *depth.outer, depth.k, *depth.inner])
    return loops


def _merged(sch: Schedule, block: BlockRV, loops: list[LoopRV]) -> list[LoopRV]:
    """With each run of them that is contiguous in memory fused."""
    merged: list[LoopRV] = []
    while loops:
        loops, last = merge_trailing(sch, block, loops)
        merged.insert(0, last)
    return merged


def fastest_instruction(sch: Schedule, block: BlockRV) -> Intrinsic | None:
    """Of the target's that take the types of the block's two factors."""
    compute = sch.get(block).compute
    pair = operands_of_product(compute.body)
    allowed = (one for one in sch.state.target.backend.intrinsics if sch.state.program.precision in one.precisions)
    fitting = (one for one in allowed if pair and one.takes(pair))
    return next((intrinsic for intrinsic in fitting if can_sum_in(compute, intrinsic)), None)
