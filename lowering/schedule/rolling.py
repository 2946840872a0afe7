"""The primitive that fuses a sum with the maximum that it depends on, which turns attention into flash attention.

It rests on one law. If `m` moves to `n`, then a sum of `exp(x - m) * g` is repaired by the factor `exp(m - n)`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from torch_autosched.lowering.ir.contraction import written_factors
from torch_autosched.lowering.ir.expr import (
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    apply,
    free_vars,
    loads,
    nodes,
    rewrite,
    substitute,
)
from torch_autosched.lowering.ir.index import ZERO, Index, Var, substitute_guards
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute, identity
from torch_autosched.lowering.ir.region import invert
from torch_autosched.lowering.ir.tree import (
    Block,
    Loop,
    Role,
    attach,
    blocks_under,
    chain,
    detach,
    kernel_of,
    loops_around,
    place_of,
)
from torch_autosched.lowering.names import Names
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import clone_loops, require_movable

_OTHER_BASE = {"exp": "exp2", "exp2": "exp"}


@primitive(inputs={"block": Block, "loop": Loop})
def rolling_update(nest: Nest, block: Block, loop: Loop) -> None:
    """Move a sum of `exp(x - max(x)) * g` under `loop`, the outermost loop that reduces that maximum.

    for k: m max= x[k]             ->   for k_1:
    for k: s += exp(x[k] - m)               before = m;  m max= x[k_1, :]
                                            s = s * exp(before - m) + sum(exp(x[k_1, :] - m))

    If `rfactor` has split the maximum, each part gets a sum of its own, and `block` combines them.
    """
    require_movable(nest, block)
    if block.on_demand or blocks_under(kernel_of(block)) != [block]:
        raise Refusal(f"{block} shares its kernel; do this before placing it or its consumers", block)
    peak = _find_maximum(loop)
    found = _match(nest, block.compute, peak.compute)
    whole = _match(nest, block.compute, peak.factored[0]) if peak.factored and not found else None
    if not (term := found or whole):
        raise Refusal(f"choose a sum of exp(x - m) * g, where m is {peak} of that x; divide after the sum", block, peak)
    if invert(term.row, (ZERO,) * len(term.row.indices)) is None:
        raise Refusal(f"{block} must use each row of {peak} once; give it a maximum of its own", block, peak)
    earlier = {b.output for kernel in nest.root.children[: place_of(kernel_of(loop))[1]] for b in blocks_under(kernel)}
    needed = {load.buffer for part in (term.other, term.kept) if part for load in loads(part)}
    if not earlier.union(nest.program.inputs) >= needed:
        raise Refusal(f"the other factor of {block} is not ready before {loop}; inline its producer", block)
    if block.output.dtype is not block.compute.body.dtype:
        raise Refusal(f"{block} would round its partial sums; cache_write it first", block)
    if any(b.role == "running" and b.compute.operations[-1:] == (_OTHER_BASE[term.power],) for b in blocks_under(loop)):
        raise Refusal(f"the sums under {loop} must all take the same exponential", block)
    for running in (other for other in blocks_under(loop) if other.role == "running"):
        steps = loops_around(running)[loops_around(running).index(loop) + 1 :]
        if any(step.var in peak.reduce_vars and step.extent > 1 for step in steps):
            raise Refusal(f"{peak} moves several times in each step of {loop}; roll all sums before splitting it", loop)

    producers = nest.producers(block)
    if whole:
        block, term = _factor(nest, block, peak, whole)
    elif peak.compute.reducer == "max" and term.shift is term.row:
        block = _keep_nan(nest, block, term.row)
    else:
        detach(block)
    _roll(nest, block, peak, loop, term)
    _remove_unread(nest, producers)


@dataclass(frozen=True)
class _Term:
    """A term of a sum: `weight * other`, where the weight is `power(x - shift)` up to casts."""

    weight: Expr
    other: Expr | None
    power: str
    row: Load  # of the maximum
    shift: Expr
    kept: Expr | None = None  # where this fails the weight is 0, as under dropout

    def with_exponential(self, exponential: Expr) -> Expr:
        for cast in nodes(self.weight)[nodes(self.weight).index(_without_casts(self.weight)) + 1 :]:
            exponential = exponential.to(cast.dtype)
        return exponential if self.other is None else apply("mul", exponential, self.other)


def _roll(nest: Nest, block: Block, peak: Block, loop: Loop, term: _Term) -> None:
    """Place a detached sum under `loop`."""
    spatial, depths = invert(term.row, peak.store.indices), block.compute.reduce_axes
    assert spatial is not None
    repair, weights = _running_blocks(nest, peak, loop, term.power)
    if term.kept is not None:
        weights = _kept_weights(nest, block, peak, loop, term, weights)
    body = term.with_exponential(Load(weights, (*term.row.indices, *(depth.index for depth in depths))))
    block.compute = compute = replace(block.compute, body=body)
    start = Compute(nest.names.fresh(f"{block.name}_init"), compute.output, compute.axes, identity("add", body.dtype))
    repaired = apply("mul", compute.store, Load(repair, term.row.indices))
    rescale = Compute(nest.names.fresh(f"{block.name}_rescale"), compute.output, compute.axes, repaired)

    _insert(nest, Block(start, {}), "init", peak, loop, spatial, place_of(loop))
    _insert(nest, Block(rescale, {}), "rescale", peak, loop, spatial, (loop, len(loop.children)))
    bindings = dict(spatial) | {depth: peak.bindings[axis] for depth, axis in zip(depths, peak.compute.reduce_axes)}
    _insert(nest, block, "update", peak, loop, bindings, (loop, len(loop.children)))


def _kept_weights(nest: Nest, block: Block, peak: Block, loop: Loop, term: _Term, weights: Buffer) -> Buffer:
    """A block of their own, as a product would test each weight again for each of its columns."""
    whole, name = peak.compute, nest.names.fresh(f"{block.name}_kept")
    rows = invert(term.row, whole.store.indices)
    assert rows is not None and term.kept is not None
    at = dict(rows) | {ours: theirs.index for ours, theirs in zip(block.compute.reduce_axes, whole.reduce_axes)}
    body = apply("where", substitute(term.kept, at), Load(weights, tuple(axis.index for axis in whole.all_axes)), 0)
    kept = Compute(name, Buffer.dense(name, weights.extents, weights.dtype), whole.all_axes, body)
    _insert(nest, Block(kept, {}), "running", peak, loop, peak.bindings, (loop, len(loop.children)))
    return kept.output


def _restart(nest: Nest, block: Block, compute: Compute) -> None:
    position = place_of(kernel_of(block))[1]
    detach(block)
    block.compute, block.guards, block.annotations = compute, (), {}
    nest.add_kernel(position, block)


def _keep_nan(nest: Nest, block: Block, row: Load) -> Block:
    """A row that is all -inf rolls up to 0, and should give NaN. `block` mends that, after the returned sum."""
    old, name = block.compute, nest.names.fresh(f"{block.name}_rolled")
    rolled = replace(old, name=name, output=Buffer.dense(name, old.output.extents, old.output.dtype))
    mended = apply("where", apply("eq", row, -math.inf), math.nan, rolled.store)
    _restart(nest, block, Compute(old.name, old.output, old.axes, mended))
    return Block(rolled, {})


def _factor(nest: Nest, block: Block, peak: Block, term: _Term) -> tuple[Block, _Term]:
    """Make `block` combine a sum for each part of a factored maximum, and return the block of those sums."""
    assert peak.factored
    old, parts, (whole, depth_of) = block.compute, peak.compute, peak.factored
    (position,) = (n for n, axis in enumerate(parts.axes) if axis not in whole.axes)
    names = Names(axis.name for axis in old.axes)
    own = {axis: Var(names.fresh(axis.name), axis.extent) for axis in (parts.axes[position], *parts.reduce_axes)}
    renamed, (part, *depths) = {axis: new.index for axis, new in own.items()}, own.values()
    along = {ours: depth_of[theirs].substitute(renamed) for ours, theirs in zip(old.reduce_axes, whole.reduce_axes)}

    row = Load(parts.output, (*term.row.indices[:position], part.index, *term.row.indices[position:]))
    other = term.other and substitute(term.other, along)
    name = nest.names.fresh(f"{block.name}_rf")
    output = Buffer.dense(name, (part.extent, *old.output.extents), old.output.dtype)
    domain = tuple(dict.fromkeys(substitute_guards(parts.domain, renamed) + substitute_guards(old.domain, along)))
    sums = Compute(name, output, (part, *old.axes), old.body, tuple(depths), "add", domain)
    combined = apply(term.power, row - term.shift) * sums.store
    _restart(nest, block, Compute(old.name, old.output, old.axes, combined, (part,), "add"))
    return Block(sums, {}), replace(term, other=other, row=row, kept=term.kept and substitute(term.kept, along))


def _find_maximum(loop: Loop) -> Block:
    found = [b for b in blocks_under(loop) if b.compute.reducer in ("max", "maxnum") and loop.var in b.reduce_vars]
    if len(found) != 1 or found[0].on_demand:
        raise Refusal("choose a loop that reduces one maximum", loop)
    peak, around = found[0], loops_around(loop)
    if loop.kind == "vector" or not around or any(outer.var in peak.reduce_vars for outer in around):
        raise Refusal(f"choose the outermost reducing loop of {peak}; it must be serial, and inside another", loop)
    if peak.output.dtype is not peak.compute.body.dtype or not peak.output.dtype.is_float:
        raise Refusal(f"{peak} must be stored in the floating-point type that it is computed in", peak)
    return peak


def _guarded(peak: Expr) -> Expr:
    """While every term is -inf, subtracting the maximum would give NaN."""
    return apply("where", apply("eq", peak, -math.inf), 0, peak)


def _match(nest: Nest, compute: Compute, peak: Compute) -> _Term | None:
    skipped = {load.buffer for load in peak.loads}
    elementwise = {b.output: b.compute for b in nest.blocks if b.role == "whole" and not b.compute.reducer}

    def expanded(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in elementwise and node.buffer not in skipped:
            producer = elementwise[node.buffer]
            return rewrite(substitute(producer.body, dict(zip(producer.axes, node.indices))), expanded).to(node.dtype)
        return node

    if compute.reducer != "add" or [a.extent for a in compute.reduce_axes] != [a.extent for a in peak.reduce_axes]:
        return None
    pair = written_factors(compute.body)
    for factor, other in [(compute.body, None), *([pair, pair[::-1]] if pair else [])]:
        weight, kept = _apart_from_selection(rewrite(factor, expanded))
        for row in (load for load in loads(weight) if load.buffer == peak.output):
            at = dict(zip(peak.all_axes, (*row.indices, *(axis.index for axis in compute.reduce_axes))))
            for power, shift in product(_OTHER_BASE, (row, _guarded(row))):
                is_by_term = kept is None or free_vars(kept) & set(compute.axes) <= row.vars
                if is_by_term and _without_casts(weight) is apply(power, substitute(peak.body, at) - shift):
                    return _Term(weight, other, power, row, shift, kept)
    return None


def _apart_from_selection(weight: Expr) -> tuple[Expr, Expr | None]:
    """Of `where(kept, w, 0)` under any casts, `w` under those casts, and `kept`."""
    match weight:
        case Op("cast", (inner,), dtype):
            rest, kept = _apart_from_selection(inner)
            return Op("cast", (rest,), dtype), kept
        case Op("where", (kept, rest, Const("0.0"))):
            return rest, kept
    return weight, None


def _without_casts(expr: Expr) -> Expr:
    while isinstance(expr, Op) and expr.name == "cast" and expr.dtype.is_float:
        expr = expr.args[0]
    return expr


def _running_blocks(nest: Nest, peak: Block, loop: Loop, power: str) -> tuple[Buffer, Buffer]:
    """The repair factors and the exponentials under the running maximum. Sums over one maximum share them."""
    compute = peak.compute
    if running := [b.output for b in blocks_under(loop) if b.role == "running"]:
        return running[2], running[3]

    def add(suffix: str, axes: tuple[Var, ...], body: Expr, position: int) -> Load:
        name = nest.names.fresh(f"{peak.name}_{suffix}")
        new = Compute(name, Buffer.dense(name, tuple(axis.extent for axis in axes), body.dtype), axes, body)
        _insert(nest, Block(new, {}), "running", peak, loop, {a: peak.bindings[a] for a in axes}, (loop, position))
        return new.store

    if peak.role == "whole":
        value = identity("max", compute.body.dtype)
        start = Compute(nest.names.fresh(f"{peak.name}_init"), compute.output, compute.axes, value)
        _insert(nest, Block(start, {}), "init", peak, loop, {a: peak.bindings[a] for a in compute.axes}, place_of(loop))
        peak.role = "update"
    before = add("before", compute.axes, compute.store, 0)
    shift = add("shift", compute.axes, _guarded(compute.store), len(loop.children))
    repair = add("repair", compute.axes, apply(power, before - shift), len(loop.children))
    weights = add("weights", compute.all_axes, apply(power, compute.body - shift), len(loop.children))
    return repair.buffer, weights.buffer


def _insert(
    nest: Nest, block: Block, role: Role, peak: Block, loop: Loop, known: Mapping[Var, Index], place: tuple[Loop, int]
) -> None:
    """Place `block` under copies of the loops of `peak` that the `known` bindings use, and new ones for the rest."""
    around, sweeps_row = loops_around(peak), any(index.vars & peak.reduce_vars for index in known.values())
    inner = [inside for inside in around[around.index(loop) + 1 :] if peak.uses(inside.var)]
    rows, renamed = clone_loops(nest, [inside for inside in inner if inside.var not in peak.reduce_vars])
    along, more = clone_loops(nest, [inside for inside in inner if inside.var in peak.reduce_vars and sweeps_row])
    free = {axis: nest.new_loop(axis.name, axis.extent) for axis in block.compute.axes if axis not in known}
    renamed |= more
    block.bindings = {axis: index.substitute(renamed) for axis, index in known.items()}
    block.bindings |= {axis: new.var.index for axis, new in free.items()}
    block.guards, block.role = substitute_guards(peak.guards if sweeps_row else peak.spatial_guards, renamed), role
    attach(*place, chain([*rows, *free.values(), *along], [block]))


def _remove_unread(nest: Nest, blocks: Sequence[Block]) -> None:
    for block in blocks:
        if block in nest and block.output not in nest.program.outputs and not nest.consumers(block):
            producers = nest.producers(block)
            detach(block)
            _remove_unread(nest, producers)
