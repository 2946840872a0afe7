"""What a CPU schedule should take, from its instructions and their spread over the threads. It knows no caches.

The estimate ranks schedules. It is not a measurement, and is never shown as a time.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop
from torch_autosched.search.rules.traits import cost_in_operations, is_frozen

_PORTS = 2  # arithmetic instructions, and loads, in a cycle
_LATENCY = 4  # cycles, before a sum can take its next term
_TRANSPOSING_CYCLES = 4  # for each vector
_BYTES_PER_CYCLE = 16  # for each thread
_FORK_CYCLES = 3000


class BlockCost(NamedTuple):
    cycles: float  # of the busiest thread
    balance: float  # the share of that time for which the average thread works
    repeats: float  # elements computed, ragged tiles and idle lanes included, for each that is needed
    rows: int  # of the register tile
    vectors: int
    depth: int  # terms that are added before the tile is stored


def block_cost(nest: Nest, block: Block, loops: list[Loop]) -> BlockCost:
    cpu, compute, reducing = cpu_of(nest.target), block.compute, block.reduce_vars
    trips = parts = rows = depth = length = 1
    tile, grid, vectorized = {}, set(), 0
    for loop in loops:
        extent, kind = loop.var.extent, loop.kind
        trips *= extent
        if kind == "parallel":
            parts *= extent
            grid.add(loop.var)
        elif kind == "serial" and extent > 1:
            depth = depth * extent if loop.var in reducing else 1
        elif extent > 1:
            tile[loop.var] = extent
            if kind == "unrolled":
                rows *= extent
            else:
                length, vectorized = extent, vectorized + 1

    work, part = float(trips), trips / parts
    for guard in block.guards:  # loops end early, but a tile runs whole
        step = 1
        for var in guard.index.vars:
            step *= tile.get(var, 1)
        share = min(
            1, max(1, ceil_div(guard.bound - guard.index.lo, step)) * step / (guard.index.hi - guard.index.lo + 1)
        )
        work, part = work * share, part * (share if grid.isdisjoint(guard.index.vars) else 1)
    threads = min(cpu.threads, parts)
    busiest = min(part * ceil(work / part / threads), max(part, work / threads + part / 2))

    lanes = cpu.vector_bytes // max(4, compute.body.dtype.bytes) if vectorized else 1
    vectors = ceil_div(length, lanes)
    if is_product(compute) and rows > 1:
        step_cycles = max(rows * vectors / _PORTS, _LATENCY) + (rows + vectors) / 8 + 2 * rows * vectors / depth
    else:
        each = (cost_in_operations(compute) + len(compute.loads) + 1) / _PORTS + _TRANSPOSING_CYCLES * (vectorized > 1)
        step_cycles = max(rows * vectors * each, _LATENCY * bool(compute.reducer))
    cycles = 0 if is_frozen(nest, block) else busiest / (rows * length) * step_cycles
    repeats = work / compute.points * vectors * lanes / length
    return BlockCost(cycles, work / cpu.threads / busiest, repeats, rows, vectors, depth)


def total_cycles(nest: Nest, costs: list[BlockCost]) -> float:
    threaded = sum(isinstance(kernel, Loop) and kernel.kind == "parallel" for kernel in nest.root.children)
    memory = nest.program.bytes_moved / _BYTES_PER_CYCLE / (cpu_of(nest.target).threads if threaded else 1)
    return sum(cost.cycles for cost in costs) + memory + _FORK_CYCLES * threaded
