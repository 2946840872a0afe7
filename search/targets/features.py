"""A scheduled nest as a fixed list of numbers, read off its loops without lowering it.

The first is the logarithm of its analytic speed, which learnt models correct.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import log, log2, nan, prod

from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import ceil_div, next_power_of_two
from torch_autosched.lowering.ir.nest import Block, Loop, Nest, loops_around, walk
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.rules.traits import is_frozen
from torch_autosched.search.targets.cpu.estimate import BlockCost, block_cost, total_cycles
from torch_autosched.search.targets.gpu.estimate import footprints

FEATURE_SET = 1  # raise it when a feature changes, and rebuild the priors
COMPILED_WIDTH = 5
_ACCESSES, _LEVELS = 3, 6
_ANNOTATIONS = ("num_warps", "num_stages", "unroll_factor", "prefetch", "tma_loads", "tma_store", "flatten")
_ACCESS_WIDTH = 3 + 4 + _LEVELS + 1
_BLOCK_WIDTH = 16 + _LEVELS

Loops = dict[Block, list[Loop]]  # around each block, without those of one iteration


def features(nest: Nest) -> list[float]:
    """The block with the most work in detail; then, more briefly, a copy that feeds it and the last block."""
    loops: Loops = {}
    settings = {}
    for node in walk(nest.root):
        if node.annotations:
            settings.update(node.annotations)
        if isinstance(node, Block):
            loops[node] = [loop for loop in loops_around(node) if loop.var.extent > 1]
            if not nest.target.is_triton and _ends_in_pair(node, loops[node]):
                loops[node].pop()
    repeated = [block for block in loops if not is_frozen(nest, block)] or list(loops)
    main = max(repeated, key=lambda block: block.compute.points * (1 + len(block.compute.operations)))
    copy = next((block for block in loops if block.on_demand and block is not main), None)
    last = next(block for block in reversed(loops))
    chosen = [main, copy, None if last is main else last]
    row = _gpu_estimate(nest) if nest.target.is_triton else _cpu_estimate(nest, loops, chosen)
    row += [
        len(nest.root.children),
        len(loops),
        log2(1 + nest.program.flops / nest.program.bytes_moved),
        *(settings.get(key, -1) for key in _ANNOTATIONS),
    ]
    for block in chosen:
        row += _block_features(block, loops[block], nest.target) if block else [-1] * _BLOCK_WIDTH
    return row + _access_features(main, loops[main], nest)


def _ends_in_pair(block: Block, loops: list[Loop]) -> bool:
    """Two bfloat16 values that share a lane cost what one value does."""
    is_tile = len(loops) > 1 and loops[-1].extent == 2 and loops[-1].kind == loops[-2].kind == "vector"
    return is_tile and all(buffer.dtype is DType.bfloat16 for buffer in block.compute.reads)


def compiled_features(kernels: Sequence[Resources]) -> list[float]:
    """What the compiler said of the first kernel that has a dot, or else of the largest."""
    if not kernels:
        return [nan] * COMPILED_WIDTH
    used = max(kernels, key=lambda kernel: (bool(kernel.tensor_cores), kernel.registers))
    path = {None: 0, "mma.sync": 1}.get(used.tensor_cores, 2)
    return [used.registers, used.spill_bytes, used.shared_bytes, path, used.asynchronous_copies]


def _gpu_estimate(nest: Nest) -> list[float]:
    gpu, kernels = nest.target.gpu, footprints(nest)
    main, total = max(kernels, key=lambda kernel: kernel.microseconds(gpu)), sum(k.microseconds(gpu) for k in kernels)
    speed = log(gpu.least_us(nest.program.flops, nest.program.bytes_moved) / total)
    waves = main.programs / (gpu.multiprocessors * main.resident(gpu))
    return [speed, log2(total), main.registers, main.shared_bytes, main.resident(gpu), waves]


def _cpu_estimate(nest: Nest, loops: Loops, chosen: Sequence[Block | None]) -> list[float]:
    cpu, costs = nest.target.cpu, {block: block_cost(nest, block, around) for block, around in loops.items()}
    total = total_cycles(nest, list(costs.values()))
    row = [log((1 + nest.program.flops) / (cpu.threads * cpu.lanes * total)), log2(total)]
    for cost in (costs[block] if block else BlockCost(0, 1, 0, 0, 0, 1) for block in chosen):
        row += [cost.cycles / total, cost.balance, cost.repeats]
    main = max(costs.values(), key=lambda cost: cost.rows * cost.cycles)
    return [*row, main.rows, main.vectors, main.vectors * (main.rows + 1) / cpu.vector_registers, log2(main.depth)]


def _last(values: list[float], count: int) -> list[float]:
    return values[: -count - 1 : -1] + [-1] * (count - len(values))


def _block_features(block: Block, loops: list[Loop], target: Target) -> list[float]:
    reducing = block.reduce_vars
    by_kind: dict[str, list[int]] = {"parallel": [], "vector": [], "unrolled": [], "serial": []}
    in_registers, serial_terms = [], []
    for loop in loops:
        by_kind[loop.kind].append(loop.var.extent)
        if loop.kind == "serial":
            serial_terms.append(loop.var.extent if loop.var in reducing else 1)
        elif loop.kind != "parallel" and loop.var not in reducing:
            in_registers.append(loop.var.extent)
    tile, tasks, unrolled = by_kind["vector"], prod(by_kind["parallel"]), prod(by_kind["unrolled"])
    if target.is_triton:
        units, padded = target.gpu.multiprocessors, prod(map(next_power_of_two, tile))
    else:
        lanes = target.cpu.lanes
        units, padded = target.cpu.threads, prod(tile[:-1]) * ceil_div(tile[-1], lanes) * lanes if tile else lanes
    return [
        log2(block.compute.points),
        len(block.compute.operations),
        tasks * unrolled * prod(tile) * prod(by_kind["serial"]) / block.compute.points,
        log2(tasks / units),
        tasks / (ceil_div(tasks, units) * units),  # how full the last wave of threads or programs is
        log2(prod(tile)),
        prod(tile) / padded,
        *_last(list(map(log2, tile)), 3),
        unrolled,
        log2(prod(in_registers)),
        prod(in_registers) / max(1, sum(in_registers)),  # multiply-adds for each value loaded
        len(block.guards),
        bool(serial_terms) and serial_terms[-1] > 1,
        log2(prod(serial_terms[:-1])),
        *_last(list(map(log2, by_kind["serial"])), _LEVELS),
    ]


def _steps(access: Load, loops: list[Loop], kind: str) -> list[float]:
    """The bytes between turns of the last loop of a kind, and their power of two, at which cache sets collide."""
    var = next((loop.var for loop in reversed(loops) if loop.kind == kind), None)
    step = abs(access.offset.stride(var) or 0) * access.dtype.bytes if var else 0
    return [log2(1 + step), (step & -step).bit_length()]


def _access_features(block: Block, loops: list[Loop], nest: Nest) -> list[float]:
    """For each big access: how it meets the vector lanes, and the bytes that it touches under each loop."""
    lanes = next((loop.var for loop in reversed(loops) if loop.kind == "vector"), None)
    loads = sorted(block.compute.loads, key=lambda load: -load.buffer.span)[: _ACCESSES - 1]
    accesses = sorted((load.substitute(block.bindings) for load in loads), key=lambda access: lanes in access.vars)
    row: list[float] = []
    for access in [block.store, *accesses]:
        stride, size, used = access.offset.stride(lanes) if lanes else 0, access.dtype.bytes, access.vars
        row += [
            log2(access.buffer.span * size),
            any(access.buffer is buffer for buffer in nest.program.inputs),
            -1 if stride is None else min(abs(stride), 2),
            *_steps(access, loops, "unrolled"),
            *_steps(access, loops, "serial"),
        ]
        levels = []
        for loop in reversed(loops):
            size *= loop.var.extent if loop.var in used and loop.kind != "parallel" else 1
            if loop.kind == "serial":
                levels.append(log2(size))
        row += [log2(size), *levels[:_LEVELS], *[-1] * (_LEVELS - len(levels))]
    return row + [-1] * (_ACCESS_WIDTH * _ACCESSES - len(row))
