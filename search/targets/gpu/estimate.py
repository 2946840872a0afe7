"""What a Triton schedule should take on its GPU, read off its loops. It needs no compiler.

The estimate ranks schedules. It is not a measurement, and is never shown as a time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from math import hypot, prod

from torch_autosched.lowering.backends.triton.descriptors import has_aligned_rows, is_aligned
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.intrinsics import DOTS
from torch_autosched.lowering.backends.triton.repeats import as_repeats
from torch_autosched.lowering.codegen.plan import padded_output
from torch_autosched.lowering.ir.contraction import flat_factors, is_product, narrowest
from torch_autosched.lowering.ir.expr import Buffer, Load, gathers
from torch_autosched.lowering.ir.index import ZERO, Mod, Scaled, Var, ceil_div, next_power_of_two
from torch_autosched.lowering.ir.intrinsic import SummedTile, instruction_for
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop, Node, blocks_under, loops_around, walk
from torch_autosched.search.rules.traits import COSTLY_OPERATIONS, ancestors, cost_in_operations
from torch_autosched.search.targets.gpu.footprint import L2_BYTES_PER_CYCLE, LATENCY, Footprint

WARP_GROUP_ROWS = 64
_LIVE_SHARE = 0.6  # of a block's values, in registers at one time
_LEAST_LIVE_SHARE = 0.25  # even if they are halves, and each is used up soon
_SECTOR, _VECTOR = 32, 16  # bytes: the least that memory moves, and the most that a thread loads at once
_SHARED_BYTES_PER_CYCLE = 128  # for one multiprocessor
_WARP_GROUP_SHARE = 0.75  # of the data sheet's rate, which power and clocks leave to wgmma
_NARROW_COPIES_PER_CYCLE = 8
_STEP_CYCLES = 30  # for a dot's barriers and addresses
_CHAIN_STALLS = 1.2
_BANK_CONFLICTS = 3  # a float32 dot without tensor cores is so much slower if its right factor lies along K
# Registers for each word of the accumulators, as ptxas assigns them. Operands and addresses take the rest.
_WORDS_IN_A_CHAIN, _WORDS_IN_A_GROUPS_CHAIN, _WORDS_WITHOUT_TENSOR_CORES = 1.6, 1.15, 2.1
_MOST_FOR_OPERANDS = 96
_RELAYOUT_BYTES = 8192  # through which a loaded tile gets the accumulators' layout, while the next tile's loads go on


def estimate_us(nest: Nest) -> float:
    return sum(kernel.microseconds(gpu_of(nest.target)) for kernel in footprints(nest))


def footprints(nest: Nest) -> list[Footprint]:
    """Of each launch that runs at every call."""
    if footprints not in nest.analyses:  # each post-processor asks, and then the cost model
        launches: list[list[Node]] = []
        for root in nest.root.children:
            if launches and any(block.launched_with for block in blocks_under(root)):
                launches[-1].append(root)
            else:
                launches.append([root])
        every = ([_Kernel(nest, root, launch) for root in launch] for launch in launches)
        nest.analyses[footprints] = [
            reduce(Footprint.launched_with, (kernel.footprint() for kernel in kernels))
            for kernels in every
            if not kernels[0].is_preparation
        ]
    return nest.analyses[footprints]


class _Kernel:
    def __init__(self, nest: Nest, root: Node, launch: Sequence[Node]) -> None:
        self._nest, self._gpu, self._blocks = nest, gpu_of(nest.target), blocks_under(root)
        self._loops = [node for node in walk(root) if isinstance(node, Loop)]
        self._options = {
            key: value for other in launch for node in walk(other) for key, value in node.annotations.items()
        }
        self._written = {block.output for block in self._blocks}
        read = {buffer for block in self._blocks for buffer in block.compute.reads} - self._written
        elsewhere = {buffer for block in nest.blocks if block not in self._blocks for buffer in block.compute.reads}
        self._stored = self._written & elsewhere.union(nest.program.outputs)
        self._touched = read | self._stored
        self._dots = {block: shape for block in self._blocks if (shape := _dot_shape(block))}
        self._is_chain = any(other in self._dots for block in self._dots for other in ancestors(nest, block))
        self._is_peeled = bool(self._options.get("peel"))
        self._padded = {block.output: padded_output(block) for block in nest.blocks if block.alignment}
        self._staged: set[Hashable] = set()  # the dots' operands, since twins load theirs once
        self._loaded: set[Buffer] = set()  # outside any loop, so that the compiler loads it only once
        is_frozen = bool(read) and all(b in nest.program.inputs and b.name in nest.program.frozen for b in read)
        self.is_preparation = is_frozen and self._stored.isdisjoint(nest.program.outputs)

    def footprint(self) -> Footprint:
        programs = prod(loop.extent for loop in self._loops if loop.kind == "parallel")
        programs = max((block.busy.programs for block in self._blocks if block.busy), default=programs)
        total = Footprint(programs, self._gpu.warp_size * self._options.get("num_warps", 4))
        total.distinct_bytes = sum(min(prod(b.shape), b.span) * b.dtype.bytes for b in self._touched)
        total.waiting_cycles += LATENCY * bool(self._options.get("tma_loads"))  # a descriptor must be fetched first
        passing = [self._add(block, total) for block in self._blocks if block.role != "init"]
        total.registers += max(passing)
        if self._options.get("warp_specialize") and self._epilogue_loads_tiles():
            total.shared_bytes += _RELAYOUT_BYTES
        return total

    def _epilogue_loads_tiles(self) -> bool:
        epilogue = (block.compute for block in self._blocks if block not in self._dots and block.role != "init")
        return any(b not in self._written and prod(b.shape) >= step.points for step in epilogue for b in step.reads)

    def _add(self, block: Block, total: Footprint) -> float:
        """Returns the registers that the block needs only while it runs."""
        loops, compute, tile = loops_around(block), block.compute, _tile(block)
        serial = [loop for loop in loops if loop.kind in ("serial", "unrolled")]
        trips, results = (
            prod(loop.extent for loop in serial),
            prod(loop.extent for loop in serial if loop.var not in block.reduce_vars),
        )
        if block.busy:
            trips = ceil_div(block.busy.steps * block.busy.programs, total.programs)
        accesses = [*compute.loads, *(gather.table for gather in gathers(compute.body))]
        loads = [load.substitute(block.bindings) for load in accesses if load.buffer not in self._written]
        loads = [Load(self._padded.get(load.buffer, load.buffer), load.indices) for load in loads]
        dot, passing, spans = self._dots.get(block), 0.0, dict(tile)
        if is_product(compute):
            loads = [_without_repeats(load, spans) for load in loads]
        if dot:
            shared = {load: (load.buffer, load.offset.substitute(dict.fromkeys(spans, ZERO))) for load in loads}
            loads = [load for load in loads if shared[load] not in self._staged]
            self._staged.update(shared.values())
        for load in (load for load in loads if trips > 1 or load.buffer not in self._loaded):
            by_tma = bool(block.annotations.get("tma_loads")) and has_aligned_rows(load.buffer)
            passing += self._move(load, spans, trips, by_tma, total, is_staged=bool(dot))
        self._loaded.update(load.buffer for load in loads if trips == 1)
        if block.output in self._stored and block.is_producer:
            by_tma = bool(block.annotations.get("tma_store"))
            self._move(block.store, tile, results, by_tma, total, is_staged=False)
            staged = _elements(block.store, tile) * block.output.dtype.bytes
            if self._options.get("flatten") or (by_tma and results > 1):  # the next tile's loads are under way
                total.shared_bytes += staged // (2 if block.output.dtype.is_half and not by_tma else 1)
            elif by_tma:
                total.shared_bytes = max(total.shared_bytes, staged)

        words = (
            (dot[0] * dot[1] if dot else prod(tile.values())) * max(1, compute.body.dtype.bytes // 4) / total.threads
        )
        if dot:
            registers = self._add_dot(block, loads, spans, trips, total)
            total.registers += registers + (0 if self._is_chain or registers > 2 * words else passing)
            return 0
        work = cost_in_operations(compute)
        total.other_cycles += trips * max(prod(tile.values()), total.threads) * work / self._gpu.lanes
        total.waiting_cycles += LATENCY * trips * bool(loads and trips > 1 and not self._dots) + 100 * results * bool(
            compute.reducer
        )
        total.least_registers = max(total.least_registers, _LEAST_LIVE_SHARE * words)
        if self._is_chain:  # a score becomes its weight in place, unless a second product waits beside it
            beside = [dot for dot in self._dots if dot.output.shape == block.output.shape and trips > 1]
            is_rolling = any(other.role == "running" for other in self._blocks)
            return words if len(beside) > 1 and not is_rolling else 0
        if self._dots:  # values are worked on in the accumulators, unless a long formula needs its own
            is_long = block.role == "whole" and work > COSTLY_OPERATIONS
            held = {load for load in compute.loads if load.buffer in self._written}
            mixes_columns = len(held) > len({load.buffer for load in held})
            return _LIVE_SHARE * (passing + words * (1.4 if is_long or mixes_columns else 0.25))
        return _LIVE_SHARE * (passing + words * (1.5 + (trips > results)))  # a looped reduction has a sum in each lane

    def _move(
        self, access: Load, tile: dict[Var, int], trips: int, by_tma: bool, total: Footprint, is_staged: bool
    ) -> float:
        """Returns the registers that a thread needs for it: for the values, or for a dot's operand the addresses."""
        size, elements = access.dtype.bytes, _elements(access, tile)
        along = _contiguous_dimension(access, tile)
        run = min(tile[along], _run_along(access, along)) * size if along else size if elements > 1 else _SECTOR
        total.moved_bytes += trips * elements * size * max(1, _SECTOR / run)
        if by_tma:
            return 0
        width = min(_VECTOR, run) if along and _is_aligned(access, along, self._is_peeled) else size
        width = min(width, max(size, elements * size // total.threads))
        instructions = elements * size / width
        total.other_cycles += 4 * trips * instructions / self._gpu.lanes
        return (
            (1 if self._gpu.has_warp_groups else 2.5) * instructions
            if is_staged
            else elements * max(size, width % _VECTOR and 4) / 4
        ) / total.threads

    def _add_dot(self, block: Block, loads: list[Load], tile: dict[Var, int], trips: int, total: Footprint) -> float:
        """Returns the registers that it takes beside those for its loads' addresses."""
        gpu, (m, n, k), is_chain = self._gpu, self._dots[block], self._is_chain
        size = _operand_bytes(block)
        warps, words = total.threads // gpu.warp_size, m * n / total.threads
        has_tensor_cores = size <= 2 or self._nest.program.precision == "tf32"
        in_groups = has_tensor_cores and gpu.has_warp_groups and m % WARP_GROUP_ROWS == 0 and warps % 4 == 0
        # Where one dot feeds another, each warp takes 16 rows of its own, whether or not there are so many.
        rows = max(m, 16 * warps) if is_chain and m >= 16 else max(m, 16)
        if not has_tensor_cores:
            depth = next(reversed(tile))
            is_along_k = bool(loads) and all(load.offset.stride(depth) == 1 for load in loads)
            step = 2 * m * n * k / (1.4 * gpu.lanes) * (_BANK_CONFLICTS if is_along_k else 1)
            registers = min(words * _WORDS_WITHOUT_TENSOR_CORES, words + _MOST_FOR_OPERANDS)
        elif in_groups:  # each group of rows reads the whole right operand from shared memory
            reading = (rows + n * rows // WARP_GROUP_ROWS) * k * size / _SHARED_BYTES_PER_CYCLE
            step = max(rows * n * k * size / (gpu.tensor_flops * _WARP_GROUP_SHARE), reading)
            registers = words * (_WORDS_IN_A_GROUPS_CHAIN if is_chain else 1)
        else:  # each warp loads its own rows and columns from there, which overlaps its multiplying only in part
            own_sides = n if is_chain else _sides_of_a_warp(rows, n, warps)
            reading = (warps * own_sides + n + rows * (not is_chain)) * k * size / _SHARED_BYTES_PER_CYCLE
            rate = gpu.tensor_flops * (0.6 if gpu.has_warp_groups else 1) * min(1, warps / 4)
            step = (max if is_chain else hypot)(rows * n * k * size / rate, reading)
            fragments = words * (_WORDS_IN_A_CHAIN - 1) if is_chain else k * size * own_sides / (8 * gpu.warp_size)
            registers = words + min(fragments, _MOST_FOR_OPERANDS / len(self._dots))
        if size == 1 and self._nest.program.precision == "float8":  # each step's sums are apart from the total
            registers += words
        step += _STEP_CYCLES
        total.tensor_cycles += trips * step
        total.least_registers += words
        total.stalls, total.is_groups_chain = _CHAIN_STALLS if is_chain else 0, is_chain and in_groups
        self._add_pipeline(block, loads, tile, trips, step, in_groups, total)
        return registers

    def _add_pipeline(
        self,
        block: Block,
        loads: list[Load],
        tile: dict[Var, int],
        trips: int,
        step: float,
        in_groups: bool,
        total: Footprint,
    ) -> None:
        """Copies to shared memory run some steps ahead. A warp group holds on to one more, as it reads them late."""
        staged = sum(_elements(load, tile) * load.dtype.bytes for load in loads)
        is_pipelined = trips > 1 and all(_can_copy_ahead(load, tile, self._is_peeled) for load in loads)
        buffers = self._options.get("num_stages", 3) - 1 if is_pipelined else 0
        if not is_pipelined:  # each narrow element goes through a register, and the dot waits for all of them
            narrow = (load for load in loads if not _can_copy_ahead(load, tile, self._is_peeled))
            total.tensor_cycles += trips * sum(_elements(load, tile) for load in narrow) / _NARROW_COPIES_PER_CYCLE
        ahead = max(buffers - (in_groups and not self._is_chain), 0.5) if buffers else 0
        # The dots of one loop wait together, so each bears a share of that.
        together = len(self._dots)
        pace = max(step, staged / L2_BYTES_PER_CYCLE) * together
        total.waiting_cycles += trips * (max(0, LATENCY / ahead - pace) if ahead else LATENCY) / together * bool(loads)
        serial = [loop for loop in loops_around(block) if loop.kind == "serial" and loop.extent > 1]
        if len(serial) > 1 and not self._options.get("flatten"):  # only the innermost loop is pipelined
            total.waiting_cycles += LATENCY * max(1, trips / serial[-1].extent) / together
        (m, n, k), size = self._dots[block], _operand_bytes(block)
        is_fed_by_a_dot = any(a in self._dots for a in ancestors(self._nest, block))
        held = 0 if is_fed_by_a_dot and m >= n else max(0, (m + n) * k * size - staged)
        total.shared_bytes += staged * max(1, buffers + (in_groups and is_pipelined)) + held
        # Of operands that are computed, the compiler may stage less than what is loaded.
        total.least_shared_bytes += min(staged, (m + n) * k * size) * max(1, buffers if _is_bare(block) else 1)


def _sides_of_a_warp(rows: int, columns: int, warps: int) -> int:
    """The rows and columns, together, of each warp's share of a tile. Triton keeps that as square as it can."""
    while warps > 1:
        rows, columns = (rows // 2, columns) if rows >= columns and rows > 16 else (rows, max(8, columns // 2))
        warps //= 2
    return rows + columns


def _is_bare(product: Block) -> bool:
    return all(isinstance(narrowest(factor), Load) for factor in flat_factors(product.compute.body))


def _tile(block: Block) -> dict[Var, int]:
    loops = (loop for loop in loops_around(block) if loop.kind == "vector" and block.uses(loop.var))
    return {loop.var: next_power_of_two(loop.extent) for loop in loops}


def _elements(access: Load, tile: dict[Var, int]) -> int:
    return prod(size for var, size in tile.items() if var in access.vars)


def _without_repeats(load: Load, spans: dict[Var, int]) -> Load:
    """As the emitter makes it, if lanes share elements. `spans` gains the dimensions of the distinct ones."""
    if not (repeats := as_repeats(load.offset, (), [var for var in spans if var in load.offset.vars])):
        return load
    spans.update((dim, dim.extent) for dim in repeats.dims)
    return Load(replace(load.buffer, shape=(repeats.offset.hi + 1,), strides=(1,), run_time=None), (repeats.offset,))


def _summed_tile(block: Block) -> SummedTile:
    return SummedTile.of(block, (loop for loop in loops_around(block) if loop.kind == "vector"))


def _operand_bytes(block: Block) -> int:
    dot = instruction_for(block, _summed_tile(block), DOTS)
    assert dot is not None
    return dot.operand.bytes


def _dot_shape(block: Block) -> tuple[int, int, int] | None:
    """M, N and K, if the block becomes a `tl.dot`."""
    if block.compute.reducer != "add":
        return None
    tile = _summed_tile(block)
    if not instruction_for(block, tile, DOTS):
        return None
    m, n, k = (next_power_of_two(dim.extent) for dim in (*tile.results, *tile.depths))
    return m, n, k


def _is_aligned(access: Load, along: Var, is_peeled: bool) -> bool:
    """Whether Triton can prove that each run along the variable starts and ends on a vector."""
    steps = [
        atom.stride if isinstance(atom, Scaled) else n
        for atom, n in access.offset.terms
        if n != 1 or along not in atom.vars
    ]
    ends = [] if is_peeled else [guard.bound for guard in access.bounds if along in guard.index.vars]
    return access.buffer.aligned and all(is_aligned(n, access.dtype) for n in (*steps, *ends, access.offset.constant))


def _can_copy_ahead(load: Load, tile: dict[Var, int], is_peeled: bool) -> bool:
    along = _contiguous_dimension(load, tile)
    return load.dtype.bytes >= 4 or (along is not None and _is_aligned(load, along, is_peeled))


def _contiguous_dimension(access: Load, tile: dict[Var, int]) -> Var | None:
    return next((var for var in tile if access.offset.stride(var) == 1 or _run_along(access, var) > 1), None)


def _run_along(access: Load, var: Var) -> int:
    """How many of the variable's first values step through neighbouring elements. It may be several fused loops."""
    if (stride := access.offset.stride(var)) is not None:
        return next_power_of_two(var.extent) if stride == 1 else 1
    runs = (
        atom.divisor
        for atom, step in access.offset.terms
        if step == 1 and isinstance(atom, Mod) and atom.operand.stride(var) == 1
    )
    return next(runs, 1)
