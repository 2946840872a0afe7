"""Turn each statement's tile into plain loops around one register of SIMD lanes."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from math import prod

from torch_autosched.lowering.backends.cpu.hardware import Cpu
from torch_autosched.lowering.codegen.plan import For, Statement, Step
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Load, free_vars, gathers, loads, nodes
from torch_autosched.lowering.ir.index import Var, ceil_div, less_than, next_power_of_two
from torch_autosched.lowering.ir.tree import LoopKind

MAX_UNROLL = 256
_MAX_ACCUMULATORS = 32
_MAX_UNROLLED_NODES = 8  # a longer body gains nothing from unrolling, and compiles slowly


@dataclass(frozen=True)
class Lanes:
    """The variable that a statement's vectors run along. A scalar statement has a single lane."""

    var: Var
    rows: For | None = None  # a loop as long as a vector, over a square that is transposed in registers
    transposed: tuple[Load, ...] = ()
    partial_sums: tuple[Var, ...] = ()  # reducing loops whose iterations each get their own accumulator


SCALAR = Lanes(Var("#scalar", 1))


def assign_lanes(steps: list[Step], cpu: Cpu) -> dict[Statement, Lanes]:
    """Wrap the statements under `steps` in the loops that their tiles need."""
    lanes: dict[Statement, Lanes] = {}
    for position, step in enumerate(steps):
        if isinstance(step, For):
            lanes |= assign_lanes(step.body, cpu)
            continue
        added, lanes[step] = _cut_tile(step, cpu) if step.tile else ([], SCALAR)
        step.loops += tuple(added)
        nested: Step = step
        for loop in reversed(added):
            loop.body, nested = [nested], loop
        steps[position] = nested
        _check(step, lanes[step])
    return lanes


def _cut_tile(statement: Statement, cpu: Cpu) -> tuple[list[For], Lanes]:
    *outer, inner = statement.tile
    positions = (position for gather in gathers(statement.value) for position in gather.args)
    scalars = {node for position in positions if inner not in free_vars(position) for node in nodes(position)}
    in_lanes = (node.dtype for node in nodes(statement.value) if node not in scalars)
    widest = max(4, *(dtype.bytes for dtype in (statement.store.dtype, *in_lanes)))
    width = min(cpu.vector_bytes // widest, next_power_of_two(inner.extent))
    if not statement.reducer and not statement.scan:
        _, lane = _cut(trial := copy(statement), inner, width)
        if not _are_the_first_lanes(trial, lane):  # as where a reshuffle follows a ragged tile
            return [For(var, "serial") for var in statement.tile], SCALAR
    chunks, lane = _cut(statement, inner, width)

    if statement.reducer:
        vectors = prod(var.extent for var in (*outer, *chunks))
        kind: LoopKind = "unrolled" if vectors <= _MAX_ACCUMULATORS else "serial"
        partial_sums = tuple(var for var in chunks if var in statement.reduce_vars and kind == "unrolled")
        return [For(var, kind) for var in (*outer, *chunks)], Lanes(lane, partial_sums=partial_sums)

    if outer and width > 2 and _transposable(statement, outer[-1], lane):
        row_chunks, row = _cut(statement, outer.pop(), width)
        rows = For(row, "unrolled" if len(nodes(statement.value)) <= _MAX_UNROLLED_NODES else "serial")
        loops = [For(var, "serial") for var in (*outer, *row_chunks, *chunks)]
        return [*loops, rows], Lanes(lane, rows, _transposable(statement, row, lane))
    return [For(var, "serial") for var in (*outer, *chunks)], Lanes(lane)


def _cut(statement: Statement, var: Var, width: int) -> tuple[list[Var], Var]:
    """Rewrite `var` as `chunk * width + lane`. There is no chunk where one is enough."""
    lane = Var(f"{var.name}#lane", width)
    chunks = [Var(f"{var.name}#chunk", ceil_div(var.extent, width))] if var.extent > width else []
    index = sum((chunk.index * width for chunk in chunks), lane.index)
    statement.substitute({var: index})
    if var in statement.reduce_vars:
        statement.reduce_vars |= {*chunks, lane}
    statement.restrict(lane, less_than(index, var.extent))
    return chunks, lane


def _transposable(statement: Statement, row: Var, lane: Var) -> tuple[Load, ...]:
    """Loads that are contiguous across rows and scattered along the lanes."""
    candidates = (load for load in loads(statement.value) if load.offset.stride(row) == 1)
    return tuple(load for load in candidates if load.offset.stride(lane) not in (0, 1))


def _are_the_first_lanes(statement: Statement, lane: Var) -> bool:
    """Whether the valid lanes of each vector are, which is all that a partial load or store can do."""
    strides = (guard.index.stride(lane) for guard in statement.guards + statement.term_guards)
    return all(stride is not None and stride >= 0 for stride in strides)


def _check(statement: Statement, lanes: Lanes) -> None:
    if not _are_the_first_lanes(statement, lanes.var):
        raise LoweringError(
            f"the valid lanes of {statement.block} are not the first ones of each vector; "
            "vectorize a loop that was not fused after a ragged split"
        )
    if prod(loop.var.extent for loop in statement.loops if loop.kind == "unrolled") > MAX_UNROLL:
        raise LoweringError(f"{statement.block} is unrolled more than {MAX_UNROLL} times; split the loops first")
