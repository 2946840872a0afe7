"""A CPU schedule's features: its analytic estimate, then its loops."""

from __future__ import annotations

from math import log, log2, prod

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.backends.cpu.words import fills_a_word
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop
from torch_autosched.search.targets.cpu.estimate import BlockCost, block_cost, total_cycles
from torch_autosched.search.targets.features import Outline, loop_features

_NO_BLOCK = BlockCost(cycles=0, balance=1, repeats=0, rows=0, vectors=0, depth=1)


def cpu_features(nest: Nest) -> list[float]:
    cpu, outline = cpu_of(nest.target), Outline.of(nest)
    for block, loops in outline.loops.items():
        if _ends_in_word(block, loops):
            loops.pop()

    def in_whole_vectors(tile: list[int]) -> int:
        *rows, length = tile or [1]
        return prod(rows) * ceil_div(length, cpu.lanes) * cpu.lanes

    is_dynamic = any(loop.annotations.get("thread_schedule") == "dynamic" for loop in outline.loops[outline.main])
    return [*_estimate(nest, outline), is_dynamic, *loop_features(nest, outline, cpu.threads, in_whole_vectors)]


def _estimate(nest: Nest, outline: Outline) -> list[float]:
    cpu, costs = cpu_of(nest.target), {block: block_cost(nest, block, loops) for block, loops in outline.loops.items()}
    total = total_cycles(nest, list(costs.values()))
    row = [log((1 + nest.program.flops) / (cpu.threads * cpu.lanes * total)), log2(total)]
    for block in outline.blocks:
        cost = costs[block] if block else _NO_BLOCK
        row += [cost.cycles / total, cost.balance, cost.repeats]
    main = max(costs.values(), key=lambda cost: cost.rows * cost.cycles)
    return [*row, main.rows, main.vectors, main.vectors * (main.rows + 1) / cpu.vector_registers, log2(main.depth)]


def _ends_in_word(block: Block, loops: list[Loop]) -> bool:
    """Narrow values that share a lane cost what one value does."""
    is_tile = len(loops) > 1 and loops[-1].kind == loops[-2].kind == "vector"
    return is_tile and all(fills_a_word(buffer.dtype, loops[-1].extent) for buffer in block.compute.reads)
