"""Attention and other chains of products on the CPU: a panel's rows lie along the lanes, through every block."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import Var, ceil_div
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.chain import feeds_product, fuse_chain, rolling_choices, row_loop, rows_and_columns
from torch_autosched.search.rules.steps import TileSizes, choose, extent, loops_below, parallelize, powers_of_two
from torch_autosched.search.targets.cpu.threads import THREADED_WORK

_STEP = 256  # columns for each rolling update
_LONGEST_WHOLE_ROW = 2048
_PANEL_ELEMENTS = 1 << 15  # of one block's result, as a thread holds several at once
_HEADS_PER_THREAD = 6


class FuseChain:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node = sch.get(block)
        axes = rows_and_columns(node.compute)
        if not axes or not feeds_product(sch.state, node):
            return [sch]
        rows, columns = axes
        spaces = []
        for is_rolling in rolling_choices(columns, _LONGEST_WHOLE_ROW, _STEP):
            with suppress(ScheduleError):
                spaces.append(_build(sch.copy(), block, rows, columns, is_rolling))
        return spaces or [sch]


def _build(sch: Schedule, block: BlockRV, rows: Var, columns: Var, is_rolling: bool) -> Schedule:
    work = sch.get(block).compute.points
    heights = _panel_heights(sch, block, rows.extent, _STEP if is_rolling else columns.extent)
    steps = TileSizes(powers_of_two(64, 512, columns.extent), _STEP) if is_rolling else None
    chain = fuse_chain(sch, block, rows, columns, heights, steps)
    for member in chain.members:
        _put_rows_on_lanes(sch, member, chain.own_loops(sch, member), chain.panel)
    if work >= THREADED_WORK:
        # The panels of one head share its keys and values, so they stay with one thread if there are heads enough.
        heads = prod(extent(sch, loop) for loop in chain.batch)
        shared = chain.batch if heads >= _HEADS_PER_THREAD * cpu_of(sch.state.target).threads else chain.grid
        parallelize(sch, shared)
        for loop in shared:
            sch.annotate(loop, "thread_schedule", "dynamic")
    return sch


def _panel_heights(sch: Schedule, block: BlockRV, rows: int, columns: int) -> TileSizes:
    """The candidates for the rows of a panel, in whole vectors, and the one that wastes the fewest lanes."""
    cpu = cpu_of(sch.state.target)
    lanes = cpu.vector_bytes // sch.get(block).compute.body.dtype.bytes
    most = min(ceil_div(rows, lanes), max(1, _PANEL_ELEMENTS // columns // lanes), cpu.vector_registers // 8)
    heights = [count * lanes for count in range(1, most + 1)]
    if _reads_by_blocks_of_rows(sch, rows):  # steps can be skipped only if a panel lies within one
        heights = [height for height in heights if height.bit_count() == 1]
    return TileSizes(heights, min(heights, key=lambda height: ceil_div(rows, height) * max(height, 1.5 * lanes)))


def _reads_by_blocks_of_rows(sch: Schedule, rows: int) -> bool:
    computes = (block.compute for block in sch.state.blocks if not block.compute.reducer)
    pairs = ((load, axis) for compute in computes for load in compute.loads for axis in compute.axes)
    return any(
        not load.dtype.is_float and axis.extent == rows and load.offset.stride(axis) is None for load, axis in pairs
    )


def _put_rows_on_lanes(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> None:
    """Reductions along a row then need no shuffles, and each result is packed just as the next product reads it."""
    node, cpu, rows = sch.get(block), cpu_of(sch.state.target), row_loop(sch, block, own, panel)
    reducing = [loop for loop in own if sch.get(loop).var in node.reduce_vars]
    others = [loop for loop in own if loop is not rows and loop not in reducing]
    others.sort(key=lambda loop: extent(sch, loop) > 1)
    from_memory = _inputs_along(sch, node, sch.get(rows).var)

    if as_contraction(node.compute) and others and extent(sch, others[-1]) > 1:
        vectors = ceil_div(extent(sch, rows) * node.compute.body.dtype.bytes, cpu.vector_bytes)
        length, fitting = extent(sch, others[-1]), (cpu.vector_registers - 2) // vectors - 1
        heights = [height for height in (2, 3, 4, 5, 6, 8, 10, 12, 14, 16) if height <= length]
        best = min((h for h in heights if h <= fitting), key=lambda h: ceil_div(length, h) * (max(h * vectors, 8) + 3))
        tiles, unrolled = sch.split(others.pop(), [None, choose(sch, heights, best)])
        sch.reorder(*others, tiles, *reducing, unrolled, rows)
        sch.unroll(unrolled)
        sch.annotate(reducing[-1], "unroll_factor", 2)
        for position in from_memory:
            packed = sch.cache_read(block, position, "local")
            sch.compute_at(packed, panel)
            for loop in loops_below(sch, packed, panel)[-2:]:
                sch.vectorize(loop)
    elif others and not reducing and node.output in sch.state.program.outputs:
        sch.reorder(*others[:-1], rows, others[-1])  # transposed in registers, to be stored along its own rows
        sch.vectorize(others[-1])
    else:
        sch.reorder(*others, *reducing, rows)
        if others and not reducing and from_memory:
            sch.vectorize(others[-1])
    sch.vectorize(rows)


def _inputs_along(sch: Schedule, block: Block, rows: Var) -> list[int]:
    """The positions of the block's loads that take a value for each row from the task's inputs."""
    loads = [load.substitute(block.bindings) for load in block.compute.loads]
    return [n for n, load in enumerate(loads) if load.buffer in sch.state.program.inputs and rows in load.offset.vars]
