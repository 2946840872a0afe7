"""A contraction in Triton: a program keeps one tile of the result, and steps along K with `tl.dot`.

There is a program for each tile; or a persistent one for each multiprocessor, which works through many tiles;
or, where tiles are few and K is long, several for each tile, whose parts a second kernel adds up.
Where only the last wave is short of tiles, stream-K shares out the steps of those.
"""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.backends.triton.descriptors import has_aligned_rows
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.intrinsics import LEAST_DOT_DEPTH
from torch_autosched.lowering.backends.triton.specialising import specialisation
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction, flat_factors, narrowest
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import Depth, MatmulLoops, fastest_instruction, matmul_loops
from torch_autosched.search.rules.steps import (
    SharedChoices,
    attach_epilogue,
    choose,
    extent,
    loops_below,
    parallelize,
    powers_of_two,
)
from torch_autosched.search.targets.gpu import matrix_vector
from torch_autosched.search.targets.gpu.estimate import WARP_GROUP_ROWS
from torch_autosched.search.targets.gpu.operand_sums import launched_together, operand_sum
from torch_autosched.search.targets.gpu.padding import with_aligned_rows
from torch_autosched.search.targets.gpu.scaled_blocks import block_by_block, total_of_blocks
from torch_autosched.search.targets.gpu.siblings import (
    Twins,
    column_tiles,
    family_of,
    inline_the_norm,
    statistics_before,
    take_own_statistics,
)
from torch_autosched.search.targets.gpu.steps import (
    TMA_POINTS,
    can_store_by_tma,
    finish_kernel,
    make_tile,
    offer_tma_loads,
    pull_in_statistics,
    warp_counts,
)

_SMALLEST = 16
_NARROWEST = 32  # of a first guess
_STEP_OF_BYTES = 128  # along K: as many bytes as 64 halves take, and all that 128 bits of 4-bit weights are spread over
_FULL_SHARE = 0.8  # of the waves' places: with fewer tiles, the last wave is worth sharing out
_FEWEST_STEPS = 4  # along K, for one part of a split
_LONG_DEPTH = 4096  # from here on, parts of K fill the GPU better than narrower tiles do


class _Form(Enum):
    PLAIN = auto()
    PERSISTENT = auto()
    SPECIALISED = auto()  # persistent, with warps that only load and warps that only multiply
    SPLIT = auto()
    NESTED = auto()  # a loop for a window's taps, around that over channels, which then has no division in it
    STREAMED = auto()  # a kernel before this one shares out the steps of the tiles that would half fill a wave


class _Member(NamedTuple):
    twins: Twins
    loops: MatmulLoops


class _Tile(NamedTuple):
    height: int
    width: int
    step: int


class TileContraction:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if not as_contraction(sch.get(block).compute):
            return matrix_vector.spaces(sch, block)
        if total := total_of_blocks(sch.state, sch.get(block)):
            with suppress(ScheduleError):
                return [block_by_block(start := sch.copy(), block, start.get_block(total.name))]
        return [space for start in with_aligned_rows(sch, block) for space in _spaces(start, block)]


def _spaces(sch: Schedule, block: BlockRV) -> list[Schedule]:
    inline_the_norm(sch, block)
    family = family_of(sch, block)
    is_alone = len(family) == 1 and not family[0].second and not statistics_before(sch.state, sch.get(block))
    members = []
    for twins in family:
        take_own_statistics(sch, twins)
        loops = matmul_loops(sch, twins.first, _choose_depth)
        assert loops is not None
        members.append(_Member(twins, loops))
    loops, units = members[0].loops, gpu_of(sch.state.target).multiprocessors
    tile, coarse = _first_tile(sch, members, _NARROWEST), _first_tile(sch, members, WARP_GROUP_ROWS)
    tiles, depth = _tile_count(sch, members, tile), prod(extent(sch, loop) for loop in (*loops.outer_depth, loops.k))
    may_split = is_alone and not family[0].distance and depth >= 2 * _FEWEST_STEPS * coarse.step
    forms = [(_Form.PLAIN, tile)]
    if len(family) == 1 and tiles > 2 * units:
        forms.append((_Form.PERSISTENT, tile))
        if is_alone and specialisation(sch.state.target) and _loads_plain_matrices(sch.get(block).compute):
            forms.append((_Form.SPECIALISED, tile._replace(width=min(tile.width, 128))))
    if may_split and _tile_count(sch, members, coarse) < units:
        is_likelier = depth >= _LONG_DEPTH and _tile_count(sch, members, coarse) < units // 2
        forms.insert(0 if is_likelier else len(forms), (_Form.SPLIT, coarse))
    if loops.outer_depth and extent(sch, loops.k) >= _FEWEST_STEPS * tile.step:
        forms.append((_Form.NESTED, tile))
    spaces = [_build(sch.copy(), members, form, guess) for form, guess in forms]
    if beside := operand_sum(sch.state):
        plain = [form for form, _ in forms].index(_Form.PLAIN)
        with suppress(ScheduleError):
            joined = spaces[plain].copy()
            spaces.insert(plain, launched_together(joined, loops.block, joined.get_block(beside.name)))
    square = tile._replace(width=min(tile.width, 128))  # its programs hold two tiles of accumulators
    tiles, has_fixed_sizes = _tile_count(sch, members, square), not sch.state.program.sizes
    is_ragged = units < tiles < _FULL_SHARE * units * ceil_div(tiles, units)
    if may_split and depth >= _LONG_DEPTH and is_ragged and has_fixed_sizes:
        with suppress(ScheduleError):
            spaces.append(_build(sch.copy(), members, _Form.STREAMED, square))
    return spaces


def _loads_plain_matrices(product: Compute) -> bool:
    factors = list(map(narrowest, flat_factors(product.body)))
    return all(isinstance(f, Load) and f.dtype.is_half and has_aligned_rows(f.buffer) and not f.bounds for f in factors)


def _choose_depth(sch: Schedule, loops: list[LoopRV]) -> Depth:
    """The longest, or all of them as one if even that is too short for a dot."""
    longest = max(loops, key=lambda loop: extent(sch, loop))
    if extent(sch, longest) < LEAST_DOT_DEPTH and len(loops) > 1:
        return Depth([], sch.fuse(*loops), [])
    return Depth([loop for loop in loops if loop is not longest], longest, [])


def _tile_count(sch: Schedule, members: Sequence[_Member], tile: _Tile) -> int:
    def count(loops: MatmulLoops) -> int:
        batch = prod(extent(sch, loop) for loop in loops.batch)
        return batch * ceil_div(extent(sch, loops.m), tile.height) * ceil_div(extent(sch, loops.n), tile.width)

    return sum(count(member.loops) for member in members)


def _sides(sch: Schedule, members: Sequence[_Member]) -> list[list[int]]:
    """The candidates along M, N and K. Without a dot, a program holds all of a step's products at once."""
    loops = members[0].loops
    dot = fastest_instruction(sch, loops.block)
    lengths = extent(sch, loops.m), max(extent(sch, member.loops.n) for member in members)
    sides = [powers_of_two(_SMALLEST, 256 if dot else 32, length) for length in lengths]
    return [*sides, powers_of_two(dot.depth, 256, extent(sch, loops.k)) if dot else [4, 8]]


def _first_tile(sch: Schedule, members: Sequence[_Member], narrowest: int) -> _Tile:
    """The largest tile that pays, halved while some multiprocessors would have no program."""
    gpu, (heights, widths, _), block = gpu_of(sch.state.target), _sides(sch, members), members[0].loops.block
    dot, reads = fastest_instruction(sch, block), sch.get(block).compute.reads
    is_narrow = any(buffer.dtype.is_half for buffer in reads) or (dot is not None and dot.operand.is_quantised)
    if is_narrow and gpu.has_warp_groups:
        tallest, widest = 128, 256
    elif is_narrow or sch.state.program.precision == "tf32":
        tallest, widest = 128, 128
    else:  # without tensor cores, each thread also holds its rows and columns of the factors
        tallest, widest = 64, 64
    if any(member.twins.second for member in members):
        widest //= 2
    if sch.state.program.precision == "float8":  # each step's sums take as many registers as the total
        widest //= 2
    height, width = min(heights[-1], tallest), min(widths[-1], widest)
    while _tile_count(sch, members, _Tile(height, width, 0)) < gpu.multiprocessors:
        if height > max(width, WARP_GROUP_ROWS):
            height //= 2
        elif width > WARP_GROUP_ROWS or (width > narrowest and height <= WARP_GROUP_ROWS):
            width //= 2
        elif height > WARP_GROUP_ROWS:
            height //= 2
        else:
            break
    if (dot is not None and dot.operand.is_quantised) or "shr" in sch.get(block).compute.operations:
        return _Tile(height, width, _STEP_OF_BYTES)
    return _Tile(height, width, 64 if is_narrow or height * width <= 1024 else 32)


def _build(sch: Schedule, members: Sequence[_Member], form: _Form, guess: _Tile) -> Schedule:
    builder = _Builder(sch, members, form, guess)
    blocks = [builder.kernel(member) for member in members]
    for block in blocks[1:]:
        sch.join_launch(block, blocks[0])
    accumulators = guess.height * guess.width * (2 if members[0].twins.second else 1)
    warps = 8 if accumulators >= (128 * 128 if builder.gpu.has_warp_groups else 128 * 256) else 4
    counts = builder.specialisation.warps if builder.specialisation else warp_counts(sch, 2, 8)
    warps, stages = choose(sch, counts, warps), choose(sch, [1, 2, 3, 4, 5, 6], 2 if builder.gpu.is_amd else 3)
    for block in (blocks[0], *builder.earlier_launches):
        sch.annotate(block, "num_warps", warps)
        sch.annotate(block, "num_stages", stages)
    finish_kernel(sch, blocks[0])
    return sch


class _Builder:
    """Schedules each member of a family with the same decisions."""

    def __init__(self, sch: Schedule, members: Sequence[_Member], form: _Form, guess: _Tile) -> None:
        self._sch, self._form, self._guess, self._choose = sch, form, guess, SharedChoices(sch)
        self._sides, self._tiles = _sides(sch, members), _tile_count(sch, members, guess)
        self._distance = max(member.twins.distance or 0 for member in members)
        self.gpu = gpu_of(sch.state.target)
        self.specialisation = specialisation(sch.state.target) if form is _Form.SPECIALISED else None
        self.earlier_launches: list[BlockRV] = []

    def kernel(self, member: _Member) -> BlockRV:
        """Returns the block that multiplies."""
        sch, (twins, loops), (heights, _, steps) = self._sch, member, self._sides
        block, is_large = loops.block, sch.get(loops.block).compute.points >= TMA_POINTS
        m, m_tile = sch.split(loops.m, [None, self._choose("height", heights, self._guess.height)])
        n, n_tile = self._columns(loops.n, twins.distance)
        k, k_tile = sch.split(loops.k, [None, self._choose("step", steps, self._guess.step)])
        sch.reorder(m, n, *loops.outer_depth, k, m_tile, n_tile, k_tile)
        if loops.outer_depth and self._form is not _Form.NESTED:  # only the innermost loop is pipelined
            k = sch.fuse(*loops.outer_depth, k)
        make_tile(sch, block, [m_tile, n_tile, k_tile])
        grid = [*loops.batch, *self._grouped(m, n)]
        if self._form is _Form.STREAMED:
            return self._streamed(block, sch.fuse(*grid), is_large)
        if self._form is _Form.SPLIT:
            part, k = sch.split(k, [self._parts(extent(sch, k)), None])
            block = sch.rfactor(part, 0)
            grid.append(part)
        home, is_persistent = grid[-1], self._form in (_Form.PERSISTENT, _Form.SPECIALISED)
        if is_persistent:
            units = self.gpu.multiprocessors
            home, program = sch.split(sch.fuse(*grid), [None, choose(sch, [units, 2 * units, 4 * units], units)])
            sch.reorder(program, home)
            grid = [program]
        parallelize(sch, grid)
        if twins.second:
            sch.compute_with(twins.second, k)
            make_tile(sch, twins.second, loops_below(sch, twins.second, k))
        writers = [block, *attach_epilogue(sch, block, home)]
        if statistics_before(sch.state, sch.get(block)):
            pull_in_statistics(sch, home)
        if self.specialisation:
            self._specialise(block, writers[-1], home)
            return block
        for product in filter(None, (block, twins.second)):
            offer_tma_loads(sch, product, is_large, self._choose)
        if self._form in (_Form.PLAIN, _Form.PERSISTENT) and can_store_by_tma(sch, writers[-1]):
            sch.annotate(writers[-1], "tma_store", self._choose("tma_store", [0, 1], int(is_large)))
        if is_persistent:
            sch.annotate(home, "flatten", choose(sch, [0, 1], 1))
        else:
            sch.annotate(k, "peel", 1)
        return block

    def _streamed(self, block: BlockRV, tiles: LoopRV, is_large: bool) -> BlockRV:
        sch, units = self._sch, self.gpu.multiprocessors
        pieces, whole = sch.stream_k(block, choose(sch, [units, 2 * units], units))
        sch.parallel(tiles)
        attach_epilogue(sch, block, tiles)
        for product, steps in ((pieces, sch.get_loops(pieces)[2]), (whole, sch.get_loops(whole)[1])):
            offer_tma_loads(sch, product, is_large, self._choose)
            sch.annotate(steps, "peel", 1)
        self.earlier_launches.append(pieces)
        return whole

    def _specialise(self, product: BlockRV, writer: BlockRV, turn: LoopRV) -> None:
        sch, needed = self._sch, self.specialisation
        assert needed is not None
        sch.annotate(product, "tma_loads", 1)
        if needed.may_store_by_tma and can_store_by_tma(sch, writer):
            sch.annotate(writer, "tma_store", choose(sch, [0, 1], 1))
        sch.annotate(turn, "flatten", needed.flatten)
        sch.annotate(turn, "warp_specialize", 1)

    def _columns(self, columns: LoopRV, distance: int | None) -> tuple[LoopRV, LoopRV]:
        """Columns that an epilogue mixes must be in one tile, which holds whole rows or else two runs from one."""
        sch, widths, guess = self._sch, self._sides[1], self._guess.width
        if guess >= 2 * self._distance:
            whole_rows = [width for width in widths if width >= 2 * self._distance]
            return tuple(sch.split(columns, [None, self._choose("width", whole_rows, guess)]))
        halves = [width // 2 for width in widths if width <= 2 * self._distance]
        return column_tiles(sch, columns, self._choose("half_width", halves, guess // 2), distance)

    def _parts(self, steps: int) -> object:
        units, counts = self.gpu.multiprocessors, [2, 3, 4, 6, 8, 12, 16, 24, 32, 64]
        return choose(self._sch, counts, min(ceil_div(units, self._tiles), steps // _FEWEST_STEPS))

    def _grouped(self, m: LoopRV, n: LoopRV) -> list[LoopRV]:
        """Programs that run together take a few rows of tiles column by column, and so share more in the L2 cache."""
        sch, rows = self._sch, extent(self._sch, m)
        if self._tiles <= self.gpu.multiprocessors or extent(sch, n) == 1 or rows == 1:
            return [m, n]
        sizes = sorted({*powers_of_two(1, 16, rows), even := max(size for size in range(1, 13) if rows % size == 0)})
        group, row = sch.split(m, [None, self._choose("group", sizes, even)])
        sch.reorder(group, n, row)
        return [group, n, row]
