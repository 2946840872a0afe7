"""A scheduled nest as a fixed list of numbers, read off its loops without lowering it.

The first is the logarithm of its analytic speed, which learnt models correct.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import log2, nan, prod
from typing import NamedTuple

from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop, loops_around, walk
from torch_autosched.search.rules.traits import is_frozen

FEATURE_SET = 2  # raise it when a feature changes, and rebuild the priors
COMPILED_WIDTH = 5
_ACCESSES, _LEVELS = 3, 6
_ANNOTATIONS = ("num_warps", "num_stages", "unroll_factor", "prefetch", "tma_loads", "tma_store", "flatten")
_ACCESS_WIDTH = 3 + 4 + _LEVELS + 1
_BLOCK_WIDTH = 16 + _LEVELS

Loops = dict[Block, list[Loop]]  # around each block, without those of one iteration
Padded = Callable[[list[int]], int]  # from the sides of a tile to the elements that the hardware works on


class Outline(NamedTuple):
    """The blocks that are described: the one with the most work, a copy that feeds it, and the last."""

    loops: Loops
    main: Block
    copy: Block | None
    last: Block | None

    @staticmethod
    def of(nest: Nest) -> Outline:
        loops = {block: [loop for loop in loops_around(block) if loop.var.extent > 1] for block in nest.blocks}
        repeated = [block for block in loops if not is_frozen(nest, block)] or list(loops)
        main = max(repeated, key=lambda block: block.compute.points * (1 + len(block.compute.operations)))
        copy = next((block for block in loops if block.on_demand and block is not main), None)
        last = next(reversed(loops))
        return Outline(loops, main, copy, None if last is main else last)

    @property
    def blocks(self) -> tuple[Block | None, ...]:
        return self.main, self.copy, self.last


def loop_features(nest: Nest, outline: Outline, units: int = 1, padded: Padded = prod) -> list[float]:
    """What any target's features end with. It runs so many `units` of a parallel loop at once."""
    settings = {key: value for node in walk(nest.root) for key, value in node.annotations.items()}
    row = [
        len(nest.root.children),
        len(outline.loops),
        log2(1 + nest.program.flops / nest.program.bytes_moved),
        *(settings.get(key, -1) for key in _ANNOTATIONS),
    ]
    for block in outline.blocks:
        row += _block_features(block, outline.loops[block], units, padded) if block else [-1] * _BLOCK_WIDTH
    return row + _access_features(outline.main, outline.loops[outline.main], nest)


def compiled_features(kernels: Sequence[Resources]) -> list[float]:
    """What the compiler said of the first kernel that has a dot, or else of the largest."""
    if not kernels:
        return [nan] * COMPILED_WIDTH
    used = max(kernels, key=lambda kernel: (bool(kernel.tensor_cores), kernel.registers))
    path = {None: 0, "mma.sync": 1}.get(used.tensor_cores, 2)
    return [used.registers, used.spill_bytes, used.shared_bytes, path, used.asynchronous_copies]


def _last(values: list[float], count: int) -> list[float]:
    return values[: -count - 1 : -1] + [-1] * (count - len(values))


def _block_features(block: Block, loops: list[Loop], units: int, padded: Padded) -> list[float]:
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
    return [
        log2(block.compute.points),
        len(block.compute.operations),
        tasks * unrolled * prod(tile) * prod(by_kind["serial"]) / block.compute.points,
        log2(tasks / units),
        tasks / (ceil_div(tasks, units) * units),  # how full the last wave of threads or programs is
        log2(prod(tile)),
        prod(tile) / padded(tile),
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
            access.buffer in nest.program.inputs,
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
