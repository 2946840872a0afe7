"""The CPU rule for contractions that feed each other row by row, as the two products of attention do.

A thread takes one panel of rows through every block. The rows are the SIMD lanes throughout, so reductions
along a row need no shuffles, and each block leaves its result packed just as the next product reads it.
"""

from torch_autosched.lowering.ir.index import Var, ceil_div
from torch_autosched.lowering.ir.nest import Block, Nest
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import as_contraction
from torch_autosched.search.space.steps import (
    THREADED_WORK,
    attach_consumers,
    choose,
    extent,
    loops_below,
    loops_by_axis,
    parallelize,
)

_PANEL_ELEMENTS = 1 << 16  # of one block's result; several are on the stack at once


class FuseContractionChain:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, target = sch.get(block), sch.state.target
        shape = as_contraction(node.compute)
        if target.is_triton or not shape or len(shape.columns) > 1 or not _feeds_contraction(sch.state, node):
            return [sch]
        fused = sch.copy()
        loop_of = loops_by_axis(fused, block)
        rows, columns = shape.rows[-1], shape.columns[0]
        batch = [loop_of[axis] for axis in node.compute.axes if axis not in (rows, columns)]

        lanes = target.cpu.vector_bytes // node.compute.body.dtype.bytes
        most = min(ceil_div(rows.extent, lanes), max(1, _PANEL_ELEMENTS // columns.extent // lanes), 4)
        counts = [count for count in range(1, most + 1) if count < target.cpu.vector_registers // 5]
        vectors = min(
            counts, key=lambda count: ceil_div(rows.extent, count * lanes) * max(count, 1.5) * (1 + 0.01 * count)
        )
        panel, inner = fused.split(loop_of[rows], [None, choose(fused, [n * lanes for n in counts], vectors * lanes)])
        fused.reorder(*batch, panel, loop_of[columns], inner)
        members = [block, *attach_consumers(fused, panel, lambda _: True)]
        if not any(as_contraction(fused.get(member).compute) for member in members[1:]):
            return [sch]

        for member in members:
            _put_rows_on_lanes(fused, member, panel, vectors)
        if node.compute.points >= THREADED_WORK:
            parallelize(fused, [*batch, panel])
            fused.annotate(panel, "thread_schedule", "dynamic")
        return [fused]


def _feeds_contraction(nest: Nest, block: Block) -> bool:
    return any(as_contraction(user.compute) or _feeds_contraction(nest, user) for user in nest.consumers(block))


def _put_rows_on_lanes(sch: Schedule, block: BlockRV, panel: LoopRV, vectors: int) -> None:
    node, own = sch.get(block), loops_below(sch, block, panel)
    row_index = next(index for index in node.bindings.values() if sch.get(panel).var in index.vars)
    rows = next(loop for loop in own if sch.get(loop).var in row_index.vars)
    reducing = [loop for loop in own if sch.get(loop).var in node.reduce_vars]
    others = [loop for loop in own if loop is not rows and loop not in reducing]
    others.sort(key=lambda loop: extent(sch, loop) > 1)
    from_memory = _inputs_along(sch, node, sch.get(rows).var)

    if as_contraction(node.compute):
        fitting = (sch.state.target.cpu.vector_registers - 2) // vectors - 1
        length = extent(sch, others[-1])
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
