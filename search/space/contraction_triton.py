"""A contraction in Triton: each program keeps one tile of the result, and steps along K with `tl.dot`."""

from math import prod

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.steps import (
    MatmulLoops,
    attach_epilogue,
    choose,
    extent,
    parallelize,
    powers_of_two,
)

_SMALLEST = 16
_WGMMA_ROWS = 64  # a shorter tile falls back to the older, slower tensor-core instructions


def triton_space(sch: Schedule, loops: MatmulLoops) -> Schedule:
    compute, nest = sch.get(loops.block).compute, sch.state
    rows, columns, depth = (extent(sch, loop) for loop in (loops.m, loops.n, loops.k))
    is_half = all(buffer.dtype.is_half for buffer in compute.reads)
    on_tensor_cores = is_half or nest.program.precision == "tf32"
    has_dot = compute.body.dtype is DType.float32  # without it, a program holds all of a step's products at once
    heights, widths = (powers_of_two(_SMALLEST, 256 if has_dot else 32, size) for size in (rows, columns))

    # Start from the largest tile that pays, and halve it while some multiprocessors would have no program.
    height, width = (min(sizes[-1], 128 if on_tensor_cores else 64) for sizes in (heights, widths))
    batch = prod(extent(sch, loop) for loop in loops.batch)
    while batch * ceil_div(rows, height) * ceil_div(columns, width) < nest.target.gpu.multiprocessors:
        if max(height, width) <= _WGMMA_ROWS:
            break
        height, width = (height, width // 2) if width >= height else (height // 2, width)

    m, m_tile = sch.split(loops.m, [None, choose(sch, heights, height)])
    n, n_tile = sch.split(loops.n, [None, choose(sch, widths, width)])
    step = 64 if is_half or height * width <= 1024 else 32
    k, k_tile = sch.split(
        loops.k, [None, choose(sch, powers_of_two(_SMALLEST, 128, depth) if has_dot else [4, 8], step)]
    )
    sch.reorder(m, n, *loops.outer_depth, k, m_tile, n_tile, k_tile)
    parallelize(sch, [*loops.batch, m, n])
    for loop in (m_tile, n_tile, k_tile):
        sch.vectorize(loop)
    attach_epilogue(sch, loops.block, n)
    sch.annotate(loops.block, "num_warps", choose(sch, [2, 4, 8], 8 if height * width >= 128 * 128 else 4))
    sch.annotate(loops.block, "num_stages", choose(sch, [2, 3, 4, 5], 3))
    return sch
