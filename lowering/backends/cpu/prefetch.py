"""The `prefetch` annotation: while a reduction computes in registers, fetch what will be needed after it.

A burst of prefetches stalls like the loads that it replaces, so they are spread over the reduction's steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.backends.cpu.accumulators import RegisterTile
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, shared_loops, statements_in
from torch_autosched.lowering.ir.expr import Buffer, Load, contiguous_strides, loads
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Size, Var, ceil_div, less_than, weighted_sum

CACHE_LINE = 64


class Prefetch(NamedTuple):
    buffer: Buffer
    offset: Index
    guards: tuple[Guard, ...] = ()


def prefetches(kernel: KernelPlan, tiles: Mapping[Statement, RegisterTile]) -> dict[For | None, list[Prefetch]]:
    """What to prefetch in each iteration of a loop."""
    found: dict[For | None, list[Prefetch]] = {}
    private = {buffer.name for buffer in kernel.private}
    for statement, tile in tiles.items():
        for depth, ahead in enumerate(statement.loops):
            steps = [loop for loop in statement.loops[depth + 1 :] if loop.kind != "unrolled"]
            if not ahead.annotations.get("prefetch") or not steps or steps[-1] not in tile.loops:
                continue
            users = list(statements_in(ahead.body))
            split = users.index(statement) + 1
            operands = (load for user in users[:split] for load in loads(user.value))
            wanted = [p for load in operands for p in _next_rows(load, statement, ahead, steps)]
            wanted += [p for user in users[split:] for p in _epilogue_lines(user, statement, tile)]
            found.setdefault(steps[-1], []).extend(p for p in wanted if p.buffer.name not in private)
    return found


def _position(loops: Sequence[For]) -> Index:
    extents = tuple(loop.var.extent for loop in loops)
    return weighted_sum(tuple(zip((loop.var.index for loop in loops), contiguous_strides(extents))))


def _digits(number: Index, variables: Sequence[Var]) -> dict[Var, Index]:
    weights = contiguous_strides(tuple(var.extent for var in variables))
    return {var: number // weight % var.extent for var, weight in zip(variables, weights)}


def _next_rows(load: Load, reduction: Statement, ahead: For, steps: Sequence[For]) -> Iterator[Prefetch]:
    """What the load reads in the next iteration of `ahead`, if that is a contiguous range, or rows of such."""
    inner = load.offset.vars - {loop.var for loop in reduction.loops[: reduction.loops.index(ahead) + 1]}
    strides = {var: load.offset.stride(var) or 0 for var in sorted(inner, key=lambda var: var.name)}
    if not (advance := load.offset.stride(ahead.var)):
        return
    length, rows, line = 1, list[Var](), CACHE_LINE // load.dtype.bytes
    if any(stride <= 0 for stride in strides.values()):
        parts = load.offset.separate(inner)
        if not (load.dtype.is_quantised and parts and parts[1].lo == 0 and parts[1].hi + 1 == advance):
            return
        length, strides = advance, {}  # packed weights are read in an odd order, but fill their range
    for var in sorted(strides, key=strides.__getitem__):
        if rows or strides[var] > 2 * length:
            rows.insert(0, var)
        else:
            length += strides[var] * var.hi
    pace = ceil_div(length * prod(var.extent for var in rows), prod(loop.var.extent for loop in steps))
    if length < line or pace > 4 * line:  # a row would not fill a cache line, or a step would fetch too many
        return
    for ahead_of_step in range(0, pace, line):
        done = _position(steps) * pace + ahead_of_step
        start = load.offset.substitute(dict.fromkeys(inner, ZERO) | _digits(done // length, rows))
        yield Prefetch(load.buffer, start + advance + (done % length if rows else done))


def _epilogue_lines(epilogue: Statement, reduction: Statement, tile: RegisterTile) -> Iterator[Prefetch]:
    """One vector at each step, of the tensors that a statement sweeps right after each register tile."""
    shared = shared_loops([epilogue, reduction])
    if shared + tile.loops != reduction.loops or not (own := [loop.var for loop in epilogue.loops[len(shared) :]]):
        return
    step = _position([loop for loop in tile.loops if loop.kind != "unrolled"])
    for access in (*loads(epilogue.value), epilogue.place or epilogue.store):  # a write's own result has no memory
        if isinstance(access, Load) and access.offset.vars.issuperset(own):
            lanes = (v for v in access.offset.vars - {loop.var for loop in epilogue.loops} if not isinstance(v, Size))
            offset = access.offset.substitute(_digits(step, own) | dict.fromkeys(lanes, ZERO))
            yield Prefetch(access.buffer, offset, less_than(step, prod(var.extent for var in own)))
