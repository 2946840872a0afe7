"""The rule for contractions that feed each other row by row, as the two products of attention do.

One thread or program takes a panel of rows through every block. Where a maximum lies between the products, it
can step along the columns with `rolling_update`, and so never holds a whole row.
"""

from contextlib import suppress

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.index import Var, ceil_div, next_power_of_two
from torch_autosched.lowering.ir.nest import Block, Nest, blocks_under
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import as_contraction, is_untouched
from torch_autosched.search.space.steps import (
    THREADED_WORK,
    attach_consumers,
    choose,
    extent,
    loops_below,
    loops_by_axis,
    parallelize,
    powers_of_two,
)

_PANEL_ELEMENTS = 1 << 15  # of one block's result on the CPU, where several are on the stack at once
_CPU_STEP, _TRITON_STEP = 256, 64  # columns for each rolling update
_TRITON_DEPTH = 256  # the longest reduction, or row of the last result, that is held as one tile


class FuseContractionChain:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, is_triton = sch.get(block), sch.state.target.is_triton
        shape = as_contraction(node.compute)
        if not shape or len(shape.columns) > 1 or not _feeds_contraction(sch.state, node):
            return [sch]
        rows, columns = shape.rows[-1], shape.columns[0]
        longest, step = (_TRITON_DEPTH, _TRITON_STEP) if is_triton else (2048, _CPU_STEP)
        forms = [False] * (columns.extent <= longest) + [True] * (columns.extent > step)
        spaces = []
        for rolling in forms[:: -1 if columns.extent > 2 * step else 1]:
            with suppress(ScheduleError):
                spaces.append(_fuse(sch.copy(), block, rows, columns, rolling))
        return spaces or [sch]


def _feeds_contraction(nest: Nest, block: Block) -> bool:
    return any(as_contraction(user.compute) or _feeds_contraction(nest, user) for user in nest.consumers(block))


def _fuse(sch: Schedule, block: BlockRV, rows: Var, columns: Var, rolling: bool) -> Schedule:
    compute, target, loop_of = sch.get(block).compute, sch.state.target, loops_by_axis(sch, block)
    batch = [loop_of[axis] for axis in compute.axes if axis not in (rows, columns)]
    if target.is_triton:
        heights, height, steps = powers_of_two(16, 128, rows.extent), 64, powers_of_two(16, 128, columns.extent)
    else:
        heights, height = _cpu_panels(sch, block, rows.extent, _CPU_STEP if rolling else columns.extent)
        steps = powers_of_two(64, 512, columns.extent)
    panel, inner = sch.split(loop_of[rows], [None, choose(sch, heights, height)])
    shared = [panel]
    if rolling:
        guess = _TRITON_STEP if target.is_triton else _CPU_STEP
        step, column = sch.split(loop_of[columns], [None, choose(sch, steps, guess)])
        sch.reorder(*batch, panel, step, column, inner)
        attach_consumers(sch, step, lambda other: other.compute.reducer != "add")
        for waiting in (other for other in sch.state.blocks if other.compute.reducer == "add" and is_untouched(other)):
            sch.rolling_update(sch.get_block(waiting.name), step)
        shared.append(step)
    else:
        sch.reorder(*batch, panel, loop_of[columns], inner)
    attach_consumers(sch, panel, lambda _: True)
    members = blocks_under(sch.get(panel))
    if sum(bool(as_contraction(member.compute)) for member in members) < 2:
        raise ScheduleError("the second contraction cannot follow the first")

    for member in [sch.get_block(member.name) for member in members]:
        own = [loop for loop in loops_below(sch, member, panel) if sch.get(loop) is not sch.get(shared[-1])]
        (_make_tile if target.is_triton else _put_rows_on_lanes)(sch, member, own, panel)
    if target.is_triton or compute.points >= THREADED_WORK:
        parallelize(sch, [*batch, panel])
    if target.is_triton:
        sch.annotate(block, "num_warps", choose(sch, [2, 4, 8], 4))
        sch.annotate(block, "num_stages", choose(sch, [1, 2, 3, 4], 2))
    elif compute.points >= THREADED_WORK:
        sch.annotate(panel, "thread_schedule", "dynamic")
    return sch


def _row_loop(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> LoopRV:
    indices = [index for index in sch.get(block).bindings.values() if sch.get(panel).var in index.vars]
    if found := [loop for loop in own if any(sch.get(loop).var in index.vars for index in indices)]:
        return found[0]
    raise ScheduleError(f"{sch.get(block)} does not follow the panel's rows")


def _make_tile(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> None:
    if any(next_power_of_two(extent(sch, loop)) > _TRITON_DEPTH for loop in own):
        raise ScheduleError(f"{sch.get(block)} is too large for one tile")
    rows = _row_loop(sch, block, own, panel)
    if own[0] is not rows:
        sch.reorder(rows, *(loop for loop in own if loop is not rows))
    for loop in own:
        sch.vectorize(loop)


def _cpu_panels(sch: Schedule, block: BlockRV, rows: int, columns: int) -> tuple[list[int], int]:
    """The candidates for the rows of a panel, in whole vectors, and the one that wastes the fewest lanes."""
    cpu = sch.state.target.cpu
    lanes = cpu.vector_bytes // sch.get(block).compute.body.dtype.bytes
    most = min(ceil_div(rows, lanes), max(1, _PANEL_ELEMENTS // columns // lanes), cpu.vector_registers // 8)
    heights = [count * lanes for count in range(1, most + 1)]
    return heights, min(heights, key=lambda height: ceil_div(rows, height) * max(height, 1.5 * lanes))


def _put_rows_on_lanes(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> None:
    """Reductions along a row then need no shuffles, and each result is packed just as the next product reads it."""
    node, cpu, rows = sch.get(block), sch.state.target.cpu, _row_loop(sch, block, own, panel)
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
