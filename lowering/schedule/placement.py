"""Primitives that move a block under another block's loop, which fuses their kernels.

A moved block takes over the other's index expressions instead of a bounding box, so tiles of fused loops
work as well as rectangular ones.
"""

from collections.abc import Mapping, Sequence

from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Var, substitute_guards, variables, within
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.region import Access, Interval, cover, half_read, invert
from torch_autosched.lowering.ir.tree import (
    Block,
    Loop,
    Node,
    attach,
    blocks_under,
    chain,
    detach,
    kernel_of,
    loops_around,
    place_of,
    walk,
)
from torch_autosched.lowering.schedule.instruction import Refusal, primitive


@primitive(inputs={"block": Block, "loop": Loop})
def compute_at(nest: Nest, block: Block, loop: Loop, as_box: bool = False) -> None:
    """Compute, in each iteration of `loop`, the part of `block` that the consumers under it read.

    It follows a single reader's own loops. `as_box`, it computes each element once, even where windows overlap.

    for i: t[i] = f(x[i])           ->   for i_1:
    for i_1:                                 for i_3: t[i_1 * 4 + i_3] = f(...)
        for i_2: y[...] = g(t[...])          for i_2: y[...] = g(t[...])
    """
    require_movable(nest, block)
    if block.output in nest.program.outputs:
        raise Refusal(f"{block} is an output; move its consumers with reverse_compute_at instead", block)
    consumers = nest.consumers(block)
    outside = [consumer for consumer in consumers if loop not in loops_around(consumer)]
    if outside or not consumers:
        raise Refusal(f"choose a loop that encloses every consumer of {block}", loop, *outside)
    for producer in nest.producers(block):
        if kernel_of(producer) is kernel_of(loop):
            raise Refusal(f"{block} reads {producer} of the same kernel; use reverse_compute_at", producer)

    below = {node.var: node for node in walk(loop) if isinstance(node, Loop) and node is not loop}
    accesses = [
        Access(load.substitute(user.bindings).indices, _vars_below(loop, user))
        for user in consumers
        for load in user.compute.loads
        if load.buffer == block.output
    ]
    if len(accesses) == 1 and not block.compute.reducer and not as_box:
        used = variables(accesses[0].indices)
        loops, renamed = clone_loops(nest, [below[var] for var in accesses[0].inner if var in used])
        element = [index.substitute(renamed) for index in accesses[0].indices]
    else:
        loops, element = _covering_loops(nest, block, accesses, below, clips=bool(as_box))

    bindings = dict(zip(block.compute.axes, element))
    guards = [guard for axis, index in bindings.items() for guard in within(index, axis.extent)]
    loops += _fresh_loops(nest, block.compute.reduce_axes, bindings)
    first = next(child for child in loop.children if set(blocks_under(child)) & set(consumers))
    _move(block, loop, loop.children.index(first), loops, bindings, guards)
    block.on_demand = True


@primitive(inputs={"block": Block, "loop": Loop})
def reverse_compute_at(nest: Nest, block: Block, loop: Loop) -> None:
    """Compute, in each iteration of `loop`, the part of `block` whose inputs were just produced under it.

    for i_1:                        ->   for i_1:
        for i_2: t[...] = f(...)             for i_2: t[...] = f(...)
    for i: y[i] = g(t[i])                    for i_3: y[i_1 * 4 + i_3] = g(t[...])
    """
    require_movable(nest, block)
    if block.on_demand or any(kernel_of(user) is kernel_of(block) for user in nest.consumers(block)):
        raise Refusal(f"{block} shares a kernel with its consumers; move producers before consumers", block)
    shared = [*loops_around(loop), loop]
    producers = nest.producers(block)
    order = {node: position for position, node in enumerate(walk(nest.root))}
    for producer in producers:
        if loop not in loops_around(producer) and order[producer] > order[loop]:
            raise Refusal(f"{producer} runs after {loop}; move it first, or choose its loop", producer, loop)
        if unfinished := [s for s in shared if s.var in producer.reduce_vars]:
            raise Refusal(f"{producer} is not finished inside {unfinished[0]}; choose an outer loop", *unfinished)

    anchor, inverse = _find_anchor(block, loop, producers)
    templates = [inner for inner in loops_around(anchor)[len(shared) :] if inner.var in anchor.spatial_vars]
    # Nothing may change before the last refusal, so the checks run on stand-ins for the new loops.
    inner = {template.var: Var(f"#{template.name}", template.extent).index for template in templates}
    trial = {axis: index.substitute(inner) for axis, index in inverse.items()}
    free = [axis for axis in block.compute.all_axes if axis not in inverse]
    trial |= {axis: Var(f"#free {axis.name}", axis.extent).index for axis in free}
    reducing = _check_roles(block, trial, shared)
    fresh = tuple(var for index in (*inner.values(), *(trial[axis] for axis in free)) for var in index.vars)
    for producer in producers:
        _check_available(block, trial, fresh, producer, shared, inner if producer is anchor else {})

    loops, renamed = clone_loops(nest, templates)
    bindings = {axis: index.substitute(renamed) for axis, index in inverse.items()}
    reduces = {clone: inner[template.var].vars <= reducing for clone, template in zip(loops, templates)}
    spatial_loops = _fresh_loops(nest, [axis for axis in free if axis in block.compute.axes], bindings)
    reduce_loops = _fresh_loops(nest, [axis for axis in free if axis not in block.compute.axes], bindings)
    loops = [
        *(clone for clone in loops if not reduces[clone]),
        *spatial_loops,
        *(clone for clone in loops if reduces[clone]),
        *reduce_loops,
    ]
    last = [child for child in loop.children if set(blocks_under(child)) & set(producers)][-1]
    guards = cloned_guards(anchor, loops_around(anchor)[len(shared) :], renamed)
    _move(block, loop, loop.children.index(last) + 1, loops, bindings, guards)


@primitive(inputs={"block": Block, "loop": Loop})
def compute_with(nest: Nest, block: Block, loop: Loop) -> None:
    """Compute `block` at the end of `loop`, in step with the last block there that has the same sizes.

    for i, k: a[i] += x[k] * v[i, k]     ->   for i, k: a[i] += x[k] * v[i, k]
    for i, k: b[i] += x[k] * w[i, k]                    b[i] += x[k] * w[i, k]
    """
    require_movable(nest, block)
    if block.on_demand or blocks_under(kernel_of(block)) != [block] or kernel_of(block) is kernel_of(loop):
        raise Refusal(f"{block} shares its kernel; do this before placing it or its consumers", block)
    alike = [b for b in blocks_under(loop) if _sizes(b) == _sizes(block) and b.role == "whole" and not b.on_demand]
    if not alike:
        raise Refusal(f"no block under {loop} has the sizes of {block}; choose a loop of one that does", loop, block)
    other, place = alike[-1], place_of(kernel_of(loop))[1]
    if early := [b for b in nest.consumers(block) if place_of(kernel_of(b))[1] <= place]:
        raise Refusal(f"{early[0]} needs {block} before that kernel ends; choose an earlier one", early[0])
    shared = [*loops_around(loop), loop]
    if unused := [outer for outer in shared if outer.extent > 1 and not other.uses(outer.var)]:
        raise Refusal(f"{other} does not depend on {unused[0]}; choose an outer loop", other, *unused)
    in_step = {ours: other.bindings[theirs] for ours, theirs in zip(block.compute.all_axes, other.compute.all_axes)}
    templates = loops_around(other)[len(shared) :]
    for producer in (b for b in nest.producers(block) if place_of(kernel_of(b))[1] >= place):
        is_finished = loop in loops_around(producer) and not any(s.var in producer.reduce_vars for s in shared)
        if not is_finished or producer.on_demand or producer.role != "whole":
            raise Refusal(f"{producer} is not finished in time; place it under {loop} first", producer)
        _check_available(block, in_step, tuple(template.var for template in templates), producer, shared, {})
    loops, renamed = clone_loops(nest, templates)
    bindings = {axis: index.substitute(renamed) for axis, index in in_step.items()}
    _move(block, loop, len(loop.children), loops, bindings, substitute_guards(other.guards, renamed))


def _sizes(block: Block) -> tuple[list[int], ...]:
    return tuple([axis.extent for axis in axes] for axes in (block.compute.axes, block.compute.reduce_axes))


def clone_loops(nest: Nest, templates: Sequence[Loop]) -> tuple[list[Loop], dict[Var, Index]]:
    """New loops of the same extents, and the renaming onto them. Tiles stay tiles."""
    loops = [nest.new_loop(t.name, t.extent, "vector" if t.kind == "vector" else "serial") for t in templates]
    return loops, {template.var: loop.var.index for template, loop in zip(templates, loops)}


def cloned_guards(block: Block, inner: Sequence[Loop], renamed: dict[Var, Index]) -> tuple[Guard, ...]:
    """Its spatial guards, over clones of some `inner` loops. Any other that they name stands for an axis of size 1."""
    return substitute_guards(block.spatial_guards, dict.fromkeys((loop.var for loop in inner), ZERO) | renamed)


def require_whole(block: Block) -> None:
    if block.role != "whole":
        raise Refusal(
            f"{block} is part of a decomposed reduction; call decompose_reduction or rolling_update later", block
        )


def require_movable(nest: Nest, block: Block) -> None:
    require_whole(block)
    for producer in nest.producers(block):
        if producer.on_demand:
            raise Refusal(
                f"{producer} is computed under the loops of {block}; move or inline {block} before that", producer
            )


def _vars_below(loop: Loop, node: Node) -> tuple[Var, ...]:
    loops = loops_around(node)
    return tuple(inner.var for inner in loops[loops.index(loop) + 1 :])


def _fresh_loops(nest: Nest, axes: Sequence[Var], bindings: dict[Var, Index]) -> list[Loop]:
    loops = [nest.new_loop(axis.name, axis.extent) for axis in axes]
    bindings.update((axis, loop.var.index) for axis, loop in zip(axes, loops))
    return loops


def _covering_loops(
    nest: Nest, block: Block, accesses: Sequence[Access], below: dict[Var, Loop], clips: bool
) -> tuple[list[Loop], list[Index]]:
    """Loops that visit, once each, a set of elements that covers all the accesses.

    If it `clips`, a range that is the same in each iteration ends where the block does.
    """
    region = cover(block.output.shape, *accesses)
    tiles = {var for var, loop in below.items() if loop.kind == "vector"}
    loops, renamed = clone_loops(nest, [below[var] for var in region.tangled_vars[0]])
    element = [index.substitute(renamed) for index in accesses[0].indices]
    for dim, interval in region.intervals.items():
        if clips and not interval.origin.vars:
            start = min(max(0, interval.origin.constant), (size := block.output.shape[dim]) - 1)
            interval = Interval(ZERO + start, min(interval.origin.constant + interval.extent, size) - start, (ZERO,))
        element[dim] = interval.origin
        if interval.extent > 1:
            is_tile = all(offset.as_var in tiles for offset in interval.offsets)
            name = block.compute.axes[dim].name
            loops.append(loop := nest.new_loop(name, interval.extent, "vector" if is_tile else "serial"))
            element[dim] += loop.var.index
    return loops, element


def _find_anchor(block: Block, loop: Loop, producers: Sequence[Block]) -> tuple[Block, Mapping[Var, Index]]:
    """The producer under `loop` that determines most of the block's axes, and their values in its loops."""
    under = [producer for producer in producers if loop in loops_around(producer)]
    if not under:
        raise Refusal(f"{block} reads nothing produced under {loop}; choose a loop of its producer", loop, block)
    anchors = [
        (producer, inverse)
        for producer in under
        for load in block.compute.loads
        if load.buffer == producer.output and (inverse := invert(load, producer.store.indices)) is not None
    ]
    if not anchors:
        raise Refusal(f"{block} reads only part of {under[0]}, or overlapping parts; use compute_at", block)
    return max(anchors, key=lambda anchor: len(anchor[1]))


def _check_roles(block: Block, bindings: dict[Var, Index], shared: Sequence[Loop]) -> frozenset[Var]:
    reducing = variables(bindings[axis] for axis in block.compute.reduce_axes)
    if reducing & variables(bindings[axis] for axis in block.compute.axes):
        raise Refusal(f"one loop would be both spatial and reducing for {block}; do not fuse those loops", block)
    for loop in shared:
        if loop.kind == "parallel" and loop.var in reducing:
            raise Refusal(f"{block} would reduce over parallel {loop}; choose an outer loop", loop, block)
    return reducing


def _check_available(
    block: Block,
    bindings: dict[Var, Index],
    fresh: tuple[Var, ...],
    producer: Block,
    shared: Sequence[Loop],
    cloned: dict[Var, Index],
) -> None:
    """Each iteration of the loops that they have in common must produce all that `block` then reads.

    `cloned` gives the block's own loop for each of the producer's that it has a copy of.
    """
    around = loops_around(producer)
    common = {loop.var for loop in around if loop in shared and loop.extent > 1}
    tiled = [dim for dim, index in enumerate(producer.store.indices) if index.vars & common]
    written = Access(producer.store.indices, tuple(loop.var for loop in around if loop.var not in common))
    inner = (*(loop.var for loop in shared if loop.var not in common), *fresh)

    def is_covered(load: Load) -> bool:
        region = cover(load.buffer.shape, written, Access(load.substitute(bindings).indices, inner))
        same_tile = all(dim in region.tangled or region.intervals[dim].origin.vars for dim in tiled)
        return (same_tile and invert(load, producer.store.indices) is not None) or is_of_its_own_tile(load)

    def is_of_its_own_tile(load: Load) -> bool:
        store = producer.store.substitute(cloned)
        half = half_read(store, load.substitute(bindings), variables(cloned.values()))
        guards = [guard for guard in substitute_guards(producer.spatial_guards, cloned) if guard not in store.bounds]
        return half is not None and substitute_guards(guards, {half.var: half.lane}) == tuple(guards)

    if tiled and not all(is_covered(load) for load in block.compute.loads if load.buffer == producer.output):
        raise Refusal(
            f"{block} needs more of {producer} than one iteration produces; choose an outer loop", producer, block
        )


def _move(
    block: Block,
    parent: Loop,
    position: int,
    loops: Sequence[Loop],
    bindings: dict[Var, Index],
    guards: Sequence[Guard],
) -> None:
    placeholder = Loop(Var("placeholder", 1))  # detaching the block may shift its siblings
    attach(parent, position, placeholder)
    detach(block)
    block.bindings, block.guards = bindings, tuple(dict.fromkeys(guards))
    position = parent.children.index(placeholder)
    del parent.children[position]
    attach(parent, position, chain(loops, [block]))
