"""The rule for contractions that feed each other row by row, as the two products of attention do.

One thread or program takes a panel of rows through every block. Where a maximum lies between the products, it
can step along the columns with `rolling_update`, and so never holds a whole row.
"""

from contextlib import suppress
from math import prod

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.index import Var, ceil_div, next_power_of_two
from torch_autosched.lowering.ir.nest import Block, Nest, blocks_under
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import (
    THREADED_WORK,
    TMA_POINTS,
    attach_consumers,
    choose,
    extent,
    loops_below,
    loops_by_axis,
    offer_tma_loads,
    parallelize,
    powers_of_two,
    warp_counts,
)
from torch_autosched.search.rules.traits import as_contraction, is_product, is_untouched
from torch_autosched.search.targets.gpu.estimate import WARP_GROUP_ROWS

_PANEL_ELEMENTS = 1 << 15  # of one block's result on the CPU, where several are on the stack at once
_HEADS_PER_THREAD = 6
_CPU_STEP, _TRITON_STEP = 256, 64  # columns for each rolling update
_TRITON_DEPTH = 256  # the longest reduction, or row of the last result, that is held as one tile


class FuseContractionChain:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, is_triton = sch.get(block), sch.state.target.is_triton
        axes = _rows_and_columns(node.compute, is_triton)
        if not axes or not _feeds_product(sch.state, node):
            return [sch]
        rows, columns = axes
        longest, step = (_TRITON_DEPTH, _TRITON_STEP) if is_triton else (2048, _CPU_STEP)
        forms = [False] * (columns.extent <= longest) + [True] * (columns.extent > step)
        options = [(rolling, 1) for rolling in forms[:: -1 if columns.extent > 2 * step else 1]]
        if is_triton:  # too few panels to fill the GPU, as in decoding, share out the columns too
            panels = ceil_div(node.output.span // columns.extent, min(rows.extent, WARP_GROUP_ROWS))
            parts = min(2 * sch.state.target.gpu.multiprocessors // panels, columns.extent // (2 * step))
            options += [(True, parts)] * (parts > 1)
        spaces = []
        for rolling, parts in options:
            with suppress(ScheduleError):
                spaces.append(_fuse(sch.copy(), block, rows, columns, rolling, parts))
        return spaces or [sch]


def _rows_and_columns(compute: Compute, is_triton: bool) -> tuple[Var, Var] | None:
    if shape := as_contraction(compute):
        return (shape.rows[-1], shape.columns[0]) if len(shape.columns) == 1 else None
    is_one_row = (
        is_product(compute) and len(compute.axes) > 1 and compute.axes[-2].extent == 1 < compute.axes[-1].extent
    )
    return (compute.axes[-2], compute.axes[-1]) if is_triton and is_one_row else None


def _feeds_product(nest: Nest, block: Block) -> bool:
    return any(is_product(user.compute) or _feeds_product(nest, user) for user in nest.consumers(block))


def _fuse(sch: Schedule, block: BlockRV, rows: Var, columns: Var, rolling: bool, parts: int) -> Schedule:
    compute, target, loop_of = sch.get(block).compute, sch.state.target, loops_by_axis(sch, block)
    batch = [loop_of[axis] for axis in compute.axes if axis not in (rows, columns)]
    if target.is_triton:
        heights, height = powers_of_two(16, 128, rows.extent) if rows.extent > 1 else [1], 128
        steps = powers_of_two(16, 128, columns.extent)
    else:
        heights, height = _cpu_panels(sch, block, rows.extent, _CPU_STEP if rolling else columns.extent)
        steps = powers_of_two(64, 512, columns.extent)
    panel, inner = sch.split(loop_of[rows], [None, choose(sch, heights, height)])
    grid, step = [*batch, panel], None
    if rolling:
        guess = _TRITON_STEP if target.is_triton else _CPU_STEP
        step, column = sch.split(loop_of[columns], [None, choose(sch, steps, guess)])
        if parts > 1:
            part, step = sch.split(step, [choose(sch, powers_of_two(2, 64, extent(sch, step)), parts), None])
            grid.append(part)
        sch.reorder(*grid, step, column, inner)
        attach_consumers(sch, step, lambda other: other.compute.reducer != "add")
        if parts > 1:
            sch.rfactor(grid[-1], 0)
        for waiting in (other for other in sch.state.blocks if other.compute.reducer == "add" and is_untouched(other)):
            sch.rolling_update(sch.get_block(waiting.name), step)
    else:
        sch.reorder(*batch, panel, loop_of[columns], inner)
    if parts == 1:
        attach_consumers(sch, panel, lambda _: True)
    members = [sch.get_block(member.name) for member in blocks_under(sch.get(panel))]
    products = [member for member in members if is_product(sch.get(member).compute)]
    if len(products) < 2:
        raise ScheduleError("the second contraction cannot follow the first")

    for member in members:
        own = [loop for loop in loops_below(sch, member, grid[-1]) if not step or sch.get(loop) is not sch.get(step)]
        (_make_tile if target.is_triton else _put_rows_on_lanes)(sch, member, own, panel)
    if target.is_triton:
        parallelize(sch, grid)
        _pipeline(sch, products, grid[-1], step, columns)
    elif compute.points >= THREADED_WORK:
        # The panels of one head share its keys and values, so they stay with one thread if there are heads enough.
        shared = batch if prod(extent(sch, loop) for loop in batch) >= _HEADS_PER_THREAD * target.cpu.threads else grid
        parallelize(sch, shared)
        for loop in shared:
            sch.annotate(loop, "thread_schedule", "dynamic")
    return sch


def _pipeline(sch: Schedule, products: list[BlockRV], program: LoopRV, step: LoopRV | None, columns: Var) -> None:
    first, gpu = sch.get(products[0]).compute, sch.state.target.gpu
    if step:
        for position in (n for n, load in enumerate(first.loads) if columns not in load.vars):
            sch.compute_at(sch.cache_read(products[0], position, "local"), program)
        sch.annotate(step, "peel", 1)
        for product in products if as_contraction(first) else ():
            offer_tma_loads(sch, product, first.points >= TMA_POINTS)
    is_wide = as_contraction(first) and first.reduce_axes[-1].extent > 64
    sch.annotate(products[0], "num_warps", choose(sch, warp_counts(sch, 2, 8), 8 if is_wide else 4))
    sch.annotate(products[0], "num_stages", choose(sch, [1, 2, 3, 4], 1 if gpu.is_amd else 3))


def _row_loop(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> LoopRV:
    indices = [index for index in sch.get(block).bindings.values() if sch.get(panel).var in index.vars]
    if found := [loop for loop in own if any(sch.get(loop).var in index.vars for index in indices)]:
        return found[0]
    raise ScheduleError(f"{sch.get(block)} does not follow the panel's rows")


def _make_tile(sch: Schedule, block: BlockRV, own: list[LoopRV], panel: LoopRV) -> None:
    if any(next_power_of_two(extent(sch, loop)) > _TRITON_DEPTH for loop in own):
        raise ScheduleError(f"{sch.get(block)} is too large for one tile")
    with suppress(ScheduleError):  # a single row has no loop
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
