"""A scheduled nest as a fixed list of numbers, read off its loops without lowering it."""

from __future__ import annotations

from collections.abc import Sequence
from math import log2, nan, prod

from torch_autosched.lowering.ir.index import ceil_div, next_power_of_two
from torch_autosched.lowering.ir.nest import Block, Loop, Nest, loops_around, walk
from torch_autosched.lowering.lowered import Resources
from torch_autosched.lowering.target import Target
from torch_autosched.search.model.analytic import footprints

_BLOCKS, _ACCESSES, _LEVELS = 3, 3, 6
_ANNOTATIONS = ("num_warps", "num_stages", "unroll_factor", "prefetch", "tma_loads", "tma_store", "flatten")
_ACCESS_WIDTH = 3 + _LEVELS + 1
_BLOCK_WIDTH = 16 + _LEVELS


def features(nest: Nest) -> list[float]:
    """The block with the most work in detail; then, more briefly, the copies and epilogues around it."""
    main = max(nest.blocks, key=lambda block: block.compute.points * (1 + len(block.compute.operations)))
    others = sorted((block for block in nest.blocks if block is not main), key=lambda b: (b.on_demand, -_trips(b)))
    settings = {key: value for node in walk(nest.root) for key, value in node.annotations.items()}
    row = [
        len(nest.root.children),
        len(nest.blocks),
        log2(1 + nest.program.flops / nest.program.bytes_moved),
        sum(_trips(block) for block in others if block.on_demand) / main.compute.points,
        *(settings.get(key, -1) for key in _ANNOTATIONS),
    ]
    for block in [main, *others[:1], *others[1:][-1:]]:
        row += _block_features(block, nest.target)
    row += [-1] * _BLOCK_WIDTH * (_BLOCKS - min(_BLOCKS, len(nest.blocks)))
    return row + _access_features(main, nest) + (_analytic_features(nest) if nest.target.is_triton else [])


def compiled_features(kernels: Sequence[Resources]) -> list[float]:
    """What the compiler said of the first kernel that has a dot, or else of the largest."""
    if not kernels:
        return [nan] * 5
    used = max(kernels, key=lambda kernel: (bool(kernel.tensor_cores), kernel.registers))
    path = {None: 0, "mma.sync": 1}.get(used.tensor_cores, 2)
    return [used.registers, used.spill_bytes, used.shared_bytes, path, used.asynchronous_copies]


def _analytic_features(nest: Nest) -> list[float]:
    gpu, kernels = nest.target.gpu, footprints(nest)
    main, total = max(kernels, key=lambda kernel: kernel.microseconds(gpu)), sum(k.microseconds(gpu) for k in kernels)
    least_us = max(nest.program.bytes_moved / gpu.memory_bytes_per_s, nest.program.flops / gpu.peak_flops) * 1e6
    waves = main.programs / (gpu.multiprocessors * main.resident(gpu))
    return [least_us / total, log2(total), main.registers, main.shared_bytes, main.resident(gpu), waves]


def _trips(block: Block) -> int:
    return prod(loop.extent for loop in loops_around(block))


def _last(values: Sequence[float], count: int) -> list[float]:
    return [*reversed(values[-count:]), *[-1] * (count - len(values))]


def _block_features(block: Block, target: Target) -> list[float]:
    loops = [loop for loop in loops_around(block) if loop.extent > 1]
    by_kind = {
        kind: [loop.extent for loop in loops if loop.kind == kind] for kind in ("parallel", "vector", "unrolled")
    }
    tile, tasks, unrolled = by_kind["vector"], prod(by_kind["parallel"]), prod(by_kind["unrolled"])
    serial = [loop for loop in loops if loop.kind == "serial"]
    if target.is_triton:
        units, padded = target.gpu.multiprocessors, prod(map(next_power_of_two, tile))
    else:
        lanes = target.cpu.lanes
        units, padded = target.cpu.threads, prod(tile[:-1]) * ceil_div(tile[-1], lanes) * lanes if tile else lanes
    reducing = block.reduce_vars
    in_registers = [loop.extent for loop in loops if loop.kind in ("vector", "unrolled") and loop.var not in reducing]
    return [
        log2(block.compute.points),
        len(block.compute.operations),
        _trips(block) / block.compute.points,
        log2(tasks),
        tasks / (ceil_div(tasks, units) * units),  # how full the last wave of threads or programs is
        log2(prod(tile)),
        prod(tile) / padded,
        *_last([log2(extent) for extent in tile], 3),
        unrolled,
        log2(prod(in_registers)),
        prod(in_registers) / max(1, sum(in_registers)),  # multiply-adds for each value loaded
        len(block.guards),
        bool(serial) and serial[-1].var in reducing,
        log2(prod(loop.extent for loop in serial[:-1] if loop.var in reducing)),
        *_last([log2(loop.extent) for loop in serial], _LEVELS),
    ]


def _access_features(block: Block, nest: Nest) -> list[float]:
    """For each big access: how it meets the vector lanes, and the bytes that it touches under each loop."""
    loops = [loop for loop in loops_around(block) if loop.extent > 1]
    lanes: Loop | None = next((loop for loop in reversed(loops) if loop.kind == "vector"), None)
    cuts = [depth for depth, loop in enumerate(loops) if loop.kind == "serial"]
    below_grid = sum(loop.kind == "parallel" for loop in loops)
    loads = sorted(block.compute.loads, key=lambda load: -load.buffer.span)[: _ACCESSES - 1]
    accesses = [load.substitute(block.bindings) for load in loads]
    accesses.sort(key=lambda access: lanes is not None and lanes.var in access.vars)
    row: list[float] = []
    for access in [block.store, *accesses]:
        sizes = [loop.extent if loop.var in access.vars else 1 for loop in loops]
        stride = access.offset.stride(lanes.var) if lanes else 0
        row += [
            log2(access.buffer.span * access.dtype.bytes),
            access.buffer in nest.program.inputs,
            -1 if stride is None else min(abs(stride), 2),
            log2(prod(sizes[below_grid:]) * access.dtype.bytes),
            *_last([log2(prod(sizes[depth:]) * access.dtype.bytes) for depth in cuts], _LEVELS),
        ]
    return row + [-1] * (_ACCESS_WIDTH * _ACCESSES - len(row))
