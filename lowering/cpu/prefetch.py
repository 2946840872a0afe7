"""The `prefetch` annotation: while one iteration of a loop computes, fetch what the next will read."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from torch_autosched.lowering.cpu.accumulators import RegisterTile
from torch_autosched.lowering.ir.expr import Buffer, contiguous_strides, loads
from torch_autosched.lowering.ir.index import ZERO, Index, ceil_div, weighted_sum
from torch_autosched.lowering.plan import For, KernelPlan, Statement, statements_in

CACHE_LINE = 64


def prefetches(
    kernel: KernelPlan, tiles: Mapping[Statement, RegisterTile]
) -> dict[For | None, list[tuple[Buffer, Index]]]:
    """The offsets to prefetch in each iteration of a loop.

    A burst of prefetches stalls like the loads that it replaces, so they are spread evenly over the steps
    of the reduction under the annotated loop. Only reads that sweep one contiguous range qualify.
    """
    found: dict[For | None, list[tuple[Buffer, Index]]] = {}
    private = {buffer.name for buffer in kernel.private}
    for statement, tile in tiles.items():
        for depth, ahead in enumerate(statement.loops):
            steps = [loop for loop in statement.loops[depth + 1 :] if loop.kind != "unrolled"]
            if not ahead.annotations.get("prefetch") or not steps or steps[-1] not in tile.loops:
                continue
            extents = tuple(loop.var.extent for loop in steps)
            step = weighted_sum(tuple(zip((loop.var.index for loop in steps), contiguous_strides(extents))))
            outer = {loop.var for loop in statement.loops[: depth + 1]}
            for load in (load for user in statements_in(ahead.body) for load in loads(user.value)):
                inner = load.offset.vars - outer
                parts, advance = load.offset.separate(inner), load.offset.stride(ahead.var)
                if load.buffer.name in private or parts is None or not advance:
                    continue
                span, line = parts[1].hi - parts[1].lo + 1, CACHE_LINE // load.dtype.bytes
                pace = ceil_div(span, prod(extents))
                if line <= span <= 2 * prod(var.extent for var in inner) and pace <= 4 * line:
                    start = load.offset.substitute(dict.fromkeys(inner, ZERO)) + advance + step * pace
                    found.setdefault(steps[-1], []).extend((load.buffer, start + n) for n in range(0, pace, line))
    return found
