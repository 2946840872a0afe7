"""What a Triton schedule should take on its GPU, from rooflines, waves and occupancy. It needs no compiler.

The estimate ranks schedules. It is not a measurement, and is never shown as a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from torch_autosched.lowering.backends.triton.descriptors import has_aligned_rows, is_aligned
from torch_autosched.lowering.backends.triton.gpus import Gpu, gpu_of
from torch_autosched.lowering.backends.triton.intrinsics import DOTS
from torch_autosched.lowering.ir.expr import Buffer, Load, gathers
from torch_autosched.lowering.ir.index import Scaled, Var, ceil_div, next_power_of_two
from torch_autosched.lowering.ir.intrinsic import SummedTile, instruction_for
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop, Node, blocks_under, loops_around, walk
from torch_autosched.search.rules.traits import COSTLY_OPERATIONS, cost_in_operations

MOST_REGISTERS = 255
WARP_GROUP_ROWS = 64
_BASE_REGISTERS = 28
_LIVE_SHARE = 0.6  # of a block's values, in registers at one time
_LAUNCH_US = 1.5
_LATENCY = 800  # cycles, of a load from memory
_SECTOR, _VECTOR = 32, 16  # bytes: the least that memory moves, and the most that a thread loads at once
_SHARED_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 128, 64  # for one multiprocessor
_L2_SPEEDUP = 2.5  # over memory, for the whole GPU
_MOST_RESIDENT = 32  # programs on one multiprocessor


@dataclass
class Footprint:
    """One kernel. Cycles and `moved_bytes` are those of one program."""

    programs: int
    threads: int
    registers: float = _BASE_REGISTERS
    shared_bytes: int = 0
    tensor_cycles: float = 0
    other_cycles: float = 0
    waiting_cycles: float = _LATENCY
    moved_bytes: float = 0
    distinct_bytes: float = 0

    def resident(self, gpu: Gpu) -> int:
        """How many programs share a multiprocessor."""
        by_registers = gpu.registers // (self.threads * min(self.registers, MOST_REGISTERS))
        by_memory = gpu.shared_bytes // max(1, self.shared_bytes)
        return int(max(1, min(_MOST_RESIDENT, gpu.threads // self.threads, by_registers, by_memory)))

    def most_registers(self, gpu: Gpu) -> int:
        return min(MOST_REGISTERS, gpu.registers // self.threads)

    def microseconds(self, gpu: Gpu) -> float:
        turns = ceil_div(self.programs, gpu.multiprocessors)
        waves = ceil_div(turns, self.resident(gpu))
        memory_rate = gpu.memory_bytes_per_s / gpu.clock_hz
        l2_rate = min(_L2_BYTES_PER_CYCLE, _L2_SPEEDUP * memory_rate / min(self.programs, gpu.multiprocessors))
        # A program's own steps follow each other; those of its neighbours on the multiprocessor overlap them.
        issue = max(1, gpu.lanes / self.threads)
        alone = max(self.tensor_cycles + self.other_cycles * issue, self.moved_bytes / l2_rate) + self.waiting_cycles
        shared = max(self.tensor_cycles, self.other_cycles, self.moved_bytes / l2_rate)
        limits = [waves * alone, turns * shared, self.distinct_bytes / memory_rate]
        return _LAUNCH_US + (max(limits) + 0.1 * (sum(limits) - max(limits))) / gpu.clock_hz * 1e6


def estimate_us(nest: Nest) -> float:
    return sum(kernel.microseconds(gpu_of(nest.target)) for kernel in footprints(nest))


def footprints(nest: Nest) -> list[Footprint]:
    """Of each kernel that runs at every call."""
    if footprints not in nest.analyses:  # each post-processor asks, and then the cost model
        every = (_Kernel(nest, root) for root in nest.root.children)
        nest.analyses[footprints] = [kernel.footprint() for kernel in every if not kernel.is_preparation]
    return nest.analyses[footprints]


class _Kernel:
    def __init__(self, nest: Nest, root: Node) -> None:
        self._nest, self._gpu, self._blocks = nest, gpu_of(nest.target), blocks_under(root)
        self._loops = [node for node in walk(root) if isinstance(node, Loop)]
        self._options = {key: value for node in walk(root) for key, value in node.annotations.items()}
        self._written = {block.output for block in self._blocks}
        read = {buffer for block in self._blocks for buffer in block.compute.reads} - self._written
        elsewhere = {buffer for block in nest.blocks if block not in self._blocks for buffer in block.compute.reads}
        self._stored = self._written & elsewhere.union(nest.program.outputs)
        self._touched = read | self._stored
        self._dots = {block: shape for block in self._blocks if (shape := _dot_shape(block))}
        self._loaded: set[Buffer] = set()  # outside any loop, so that the compiler loads it only once
        is_frozen = bool(read) and all(b in nest.program.inputs and b.name in nest.program.frozen for b in read)
        self.is_preparation = is_frozen and self._stored.isdisjoint(nest.program.outputs)

    def footprint(self) -> Footprint:
        programs = prod(loop.extent for loop in self._loops if loop.kind == "parallel")
        total = Footprint(programs, self._gpu.warp_size * self._options.get("num_warps", 4))
        total.distinct_bytes = sum(min(prod(b.shape), b.span) * b.dtype.bytes for b in self._touched)
        total.waiting_cycles += _LATENCY * bool(self._options.get("tma_loads"))  # a descriptor must be fetched first
        passing = [self._add(block, total) for block in self._blocks if block.role != "init"]
        total.registers += max(passing)
        return total

    def _add(self, block: Block, total: Footprint) -> float:
        """Returns the registers that the block needs only while it runs."""
        loops, compute, tile = loops_around(block), block.compute, _tile(block)
        serial = [loop for loop in loops if loop.kind in ("serial", "unrolled")]
        trips, results = (
            prod(loop.extent for loop in serial),
            prod(loop.extent for loop in serial if loop.var not in block.reduce_vars),
        )
        accesses = [*compute.loads, *(gather.table for gather in gathers(compute.body))]
        loads = [load.substitute(block.bindings) for load in accesses if load.buffer not in self._written]
        dot, passing = self._dots.get(block), 0.0
        for load in (load for load in loads if trips > 1 or load.buffer not in self._loaded):
            by_tma = bool(block.annotations.get("tma_loads")) and has_aligned_rows(load.buffer)
            passing += self._move(load, tile, trips, by_tma, total, is_staged=bool(dot))
        self._loaded.update(load.buffer for load in loads if trips == 1)
        if block.output in self._stored and block.is_producer:
            by_tma = bool(block.annotations.get("tma_store"))
            self._move(block.store, tile, results, by_tma, total, is_staged=False)
            staged = _elements(block.store, tile) * block.output.dtype.bytes
            if self._options.get("flatten") or (by_tma and results > 1):  # the next tile's loads are under way
                total.shared_bytes += staged // (1 if by_tma else 2)
            elif by_tma:
                total.shared_bytes = max(total.shared_bytes, staged)

        words = prod(tile.values()) * max(1, compute.body.dtype.bytes // 4) / total.threads
        if dot:
            self._add_dot(block, dot, loads, tile, trips, total)
            total.registers += self._rows(dot[0], total) * dot[1] / total.threads + passing
            return 0
        work = cost_in_operations(compute)
        total.other_cycles += trips * max(prod(tile.values()), total.threads) * work / self._gpu.lanes
        total.waiting_cycles += _LATENCY * trips * bool(loads and trips > 1) + 100 * results * bool(compute.reducer)
        if self._dots:  # values are worked on in the accumulators, unless a long formula needs its own
            is_long = block.role == "whole" and work > COSTLY_OPERATIONS
            return _LIVE_SHARE * (passing + words * (1.4 if is_long else 0.25))
        return _LIVE_SHARE * (passing + words * (1.5 + (trips > results)))  # a looped reduction has a sum in each lane

    def _rows(self, rows: int, total: Footprint) -> int:
        """Where one dot feeds another, each warp takes 16 rows of its own, whether or not there are so many."""
        return max(rows, 16 * total.threads // self._gpu.warp_size) if len(self._dots) > 1 else rows

    def _move(
        self, access: Load, tile: dict[Var, int], trips: int, by_tma: bool, total: Footprint, is_staged: bool
    ) -> float:
        """Returns the registers that a thread needs for it: for the values, or for a dot's operand the addresses."""
        size, elements = access.dtype.bytes, _elements(access, tile)
        along = next((var for var in tile if access.offset.stride(var) == 1), None)
        run = tile[along] * size if along else size if elements > 1 else _SECTOR
        total.moved_bytes += trips * elements * size * max(1, _SECTOR / run)
        if by_tma:
            return 0
        width = min(_VECTOR, run) if along and _is_aligned(access, along) else size
        width = min(width, max(size, elements * size // total.threads))
        instructions = elements * size / width
        total.other_cycles += 4 * trips * instructions / self._gpu.lanes
        return (2.5 * instructions if is_staged else elements * max(size, width % _VECTOR and 4) / 4) / total.threads

    def _add_dot(
        self,
        block: Block,
        shape: tuple[int, int, int],
        loads: list[Load],
        tile: dict[Var, int],
        trips: int,
        total: Footprint,
    ) -> None:
        gpu, (m, n, k), stages = self._gpu, shape, self._options.get("num_stages", 3)
        m = self._rows(m, total)
        least = 2 if block.compute.body.dtype.is_float else 1  # integers that are cast to a float go in as halves
        size = min(max(least, buffer.dtype.bytes) for buffer in block.compute.reads)
        warps = total.threads // gpu.warp_size
        in_groups = gpu.has_warp_groups and m % WARP_GROUP_ROWS == 0 and warps % 4 == 0
        if size > 2 and self._nest.program.precision == "ieee":
            rate, in_groups = 1.4 * gpu.lanes, False
            total.registers += k * 2 * (m * n / total.threads) ** 0.5 / 2  # each thread holds its rows and columns
        else:
            rate = (
                gpu.tensor_flops * 2 / size * (0.6 if gpu.has_warp_groups and not in_groups else 1) * min(1, warps / 4)
            )
            total.registers += 0 if in_groups else k * size / 4 * (m + n) / warps**0.5 / gpu.warp_size / 2
        # Each group of rows reads the whole right operand from shared memory.
        operands = (m + n + m + n * max(1, m // WARP_GROUP_ROWS)) * k * size
        step = max(2 * m * n * k / rate, operands / _SHARED_BYTES_PER_CYCLE) + 30
        total.tensor_cycles += trips * step
        staged = sum(_elements(load, tile) * load.dtype.bytes for load in loads)
        is_pipelined = all(_can_copy_ahead(load, tile) for load in loads)
        ahead = stages - 1 if is_pipelined and trips > 1 else 0
        total.waiting_cycles += trips * (max(0, _LATENCY / ahead - step) if ahead else _LATENCY) * bool(loads)
        copies = max(1, ahead + gpu.has_warp_groups)
        total.shared_bytes += staged * copies + max(0, (m + n) * k * size - staged)


def _tile(block: Block) -> dict[Var, int]:
    loops = (loop for loop in loops_around(block) if loop.kind == "vector" and block.uses(loop.var))
    return {loop.var: next_power_of_two(loop.extent) for loop in loops}


def _elements(access: Load, tile: dict[Var, int]) -> int:
    return prod(size for var, size in tile.items() if var in access.vars)


def _dot_shape(block: Block) -> tuple[int, int, int] | None:
    """M, N and K, if the block becomes a `tl.dot`."""
    if block.compute.reducer != "add":
        return None
    tile = SummedTile.of(block, (loop for loop in loops_around(block) if loop.kind == "vector"))
    if not instruction_for(block, tile, DOTS):
        return None
    m, n, k = (next_power_of_two(dim.extent) for dim in (*tile.results, *tile.depths))
    return m, n, k


def _is_aligned(access: Load, along: Var) -> bool:
    """Whether Triton can prove that each run along the variable starts and ends on a vector."""
    steps = [atom.stride if isinstance(atom, Scaled) else n for atom, n in access.offset.terms if atom is not along]
    ends = [guard.bound for guard in access.bounds if along in guard.index.vars]
    return access.buffer.aligned and all(is_aligned(n, access.dtype) for n in (*steps, *ends, access.offset.constant))


def _can_copy_ahead(load: Load, tile: dict[Var, int]) -> bool:
    return load.dtype.bytes >= 4 or any(load.offset.stride(var) == 1 and _is_aligned(load, var) for var in tile)
