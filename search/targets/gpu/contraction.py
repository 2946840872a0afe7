"""A contraction in Triton: a program keeps one tile of the result, and steps along K with `tl.dot`.

There is a program for each tile; or a persistent one for each multiprocessor, which works through many tiles;
or, where tiles are few and K is long, several for each tile, whose parts a second kernel adds up.
"""

from enum import Enum, auto
from math import prod

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.intrinsics import LEAST_DOT_DEPTH
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import Depth, MatmulLoops, fastest_instruction, matmul_loops
from torch_autosched.search.rules.steps import attach_epilogue, choose, extent, parallelize, powers_of_two
from torch_autosched.search.targets.gpu.estimate import WARP_GROUP_ROWS
from torch_autosched.search.targets.gpu.steps import (
    TMA_POINTS,
    can_store_by_tma,
    make_tile,
    offer_tma_loads,
    warp_counts,
)

_SMALLEST = 16
_BUSY_SHARE = 0.8  # of the multiprocessors: with fewer programs, smaller tiles gain more than they lose
_FEWEST_STEPS = 4  # along K, for one part of a split


class _Form(Enum):
    PLAIN = auto()
    PERSISTENT = auto()
    SPLIT = auto()


class TileContraction:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        loops = matmul_loops(sch, block, _choose_depth)
        if loops is None:
            return [sch]
        height, width, step = _first_tile(sch, loops)
        tiles = _tile_count(sch, loops, height, width)
        steps = prod(extent(sch, loop) for loop in loops.outer_depth) * ceil_div(extent(sch, loops.k), step)
        units = gpu_of(sch.state.target).multiprocessors
        forms = [_Form.PLAIN]
        if tiles > 2 * units:
            forms.append(_Form.PERSISTENT)
        if tiles < units and steps >= 2 * _FEWEST_STEPS:
            forms.append(_Form.SPLIT)
        return [_build(sch.copy(), loops, form) for form in forms]


def _choose_depth(sch: Schedule, loops: list[LoopRV]) -> Depth:
    """The longest, or all of them as one if even that is too short for a dot."""
    longest = max(loops, key=lambda loop: extent(sch, loop))
    if extent(sch, longest) < LEAST_DOT_DEPTH and len(loops) > 1:
        return Depth([], sch.fuse(*loops), [])
    return Depth([loop for loop in loops if loop is not longest], longest, [])


def _tile_count(sch: Schedule, loops: MatmulLoops, height: int, width: int) -> int:
    batch = prod(extent(sch, loop) for loop in loops.batch)
    return batch * ceil_div(extent(sch, loops.m), height) * ceil_div(extent(sch, loops.n), width)


def _sides(sch: Schedule, loops: MatmulLoops) -> list[list[int]]:
    """The candidates along M, N and K. Without a dot, a program holds all of a step's products at once."""
    dot = fastest_instruction(sch, loops.block)
    sides = [powers_of_two(_SMALLEST, 256 if dot else 32, extent(sch, loop)) for loop in (loops.m, loops.n)]
    return [*sides, powers_of_two(dot.depth, 256, extent(sch, loops.k)) if dot else [4, 8]]


def _first_tile(sch: Schedule, loops: MatmulLoops) -> tuple[int, int, int]:
    """The largest tile that pays, halved while some multiprocessors would have no program."""
    gpu, (heights, widths, _) = gpu_of(sch.state.target), _sides(sch, loops)
    dot, reads = fastest_instruction(sch, loops.block), sch.get(loops.block).compute.reads
    is_narrow = any(buffer.dtype.is_half for buffer in reads) or (dot is not None and dot.operand is DType.int8)
    if is_narrow and gpu.has_warp_groups:
        tallest, widest = 128, 256
    elif is_narrow or sch.state.program.precision == "tf32":
        tallest, widest = 128, 128
    else:  # without tensor cores, each thread also holds its rows and columns of the factors
        tallest, widest = 64, 64
    height, width = min(heights[-1], tallest), min(widths[-1], widest)
    while (
        _tile_count(sch, loops, height, width) < _BUSY_SHARE * gpu.multiprocessors
        and max(height, width) > WARP_GROUP_ROWS
    ):
        height, width = (height, width // 2) if width >= height else (height // 2, width)
    return height, width, 64 if is_narrow or height * width <= 1024 else 32


def _build(sch: Schedule, loops: MatmulLoops, form: _Form) -> Schedule:
    block, gpu, guess = loops.block, gpu_of(sch.state.target), _first_tile(sch, loops)
    compute, tiles = sch.get(block).compute, _tile_count(sch, loops, *guess[:2])
    (m, m_tile), (n, n_tile), (k, k_tile) = (
        sch.split(loop, [None, choose(sch, sides, side)])
        for loop, sides, side in zip((loops.m, loops.n, loops.k), _sides(sch, loops), guess)
    )
    sch.reorder(m, n, *loops.outer_depth, k, m_tile, n_tile, k_tile)
    k = sch.fuse(*loops.outer_depth, k) if loops.outer_depth else k  # only the innermost loop is pipelined
    make_tile(sch, block, [m_tile, n_tile, k_tile])
    grid = [*loops.batch, *_grouped(sch, m, n, tiles)]

    if form is _Form.SPLIT:
        wanted = min(ceil_div(gpu.multiprocessors, tiles), extent(sch, k) // _FEWEST_STEPS)
        part, k = sch.split(k, [choose(sch, [2, 3, 4, 6, 8, 12, 16, 24, 32, 64], wanted), None])
        block = sch.rfactor(part, 0)
        grid.append(part)
    elif form is _Form.PERSISTENT:
        programs = choose(sch, [gpu.multiprocessors * count for count in (1, 2, 4)], gpu.multiprocessors)
        turn, program = sch.split(sch.fuse(*grid), [None, programs])
        sch.reorder(program, turn)
        grid = [program]
    parallelize(sch, grid)
    writers = [block, *attach_epilogue(sch, block, turn if form is _Form.PERSISTENT else grid[-1])]

    is_large = compute.points >= TMA_POINTS
    offer_tma_loads(sch, block, is_large)
    if form is not _Form.SPLIT and can_store_by_tma(sch, writers[-1]):
        sch.annotate(writers[-1], "tma_store", choose(sch, [0, 1], int(is_large)))
    if form is _Form.PERSISTENT:
        sch.annotate(turn, "flatten", choose(sch, [0, 1], 1))
    else:
        sch.annotate(k, "peel", 1)
    sch.annotate(block, "num_warps", choose(sch, warp_counts(sch, 2, 8), 8 if guess[0] * guess[1] >= 128 * 128 else 4))
    sch.annotate(block, "num_stages", choose(sch, [1, 2, 3, 4, 5, 6], 2 if gpu.is_amd else 3))
    return sch


def _grouped(sch: Schedule, m: LoopRV, n: LoopRV, tiles: int) -> list[LoopRV]:
    """Programs that run together take a few rows of tiles column by column, and so share more in the L2 cache."""
    rows = extent(sch, m)
    if tiles <= gpu_of(sch.state.target).multiprocessors or extent(sch, n) == 1 or rows == 1:
        return [m, n]
    sizes = sorted({*powers_of_two(1, 16, rows), even := max(size for size in range(1, 13) if rows % size == 0)})
    group, row = sch.split(m, [None, choose(sch, sizes, even)])
    sch.reorder(group, n, row)
    return [group, n, row]
