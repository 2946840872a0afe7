"""Primitives that take a reduction apart."""

from torch_autosched.lowering.ir.expr import Buffer, substitute
from torch_autosched.lowering.ir.index import Var, substitute_guards
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute, identity
from torch_autosched.lowering.ir.tree import Block, Loop, attach, blocks_under, chain, kernel_of, loops_around, place_of
from torch_autosched.lowering.names import Names
from torch_autosched.lowering.schedule.caches import require_unfused
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import clone_loops, cloned_guards, require_whole


@primitive(inputs={"block": Block, "loop": Loop})
def decompose_reduction(nest: Nest, block: Block, loop: Loop) -> Block:
    """Give the reduction an explicit initialising block just before `loop`, and return it.

    for i:                        ->   for i_1: s[i_1] = 0
        for k: s[i] += x[i, k]         for i:
                                           for k: s[i] += x[i, k]
    """
    require_whole(block)
    compute, around = block.compute, loops_around(block)
    if not compute.reducer:
        raise Refusal(f"{block} has nothing to initialise; choose a reduction", block)
    if block.on_demand:
        raise Refusal(f"{block} was placed by compute_at; fuse with reverse_compute_at instead", block)
    if loop not in around:
        raise Refusal(f"choose a loop around {block}", loop, block)
    depth = around.index(loop)
    if above := [outer for outer in around[:depth] if outer.var in block.reduce_vars]:
        raise Refusal(f"{above[0]} already reduces {block}; choose that loop or an outer one", above[0])
    if loop.parent is nest.root and (nest.target.backend.has_grid or len(blocks_under(loop)) > 1):
        raise Refusal(f"the accumulator would leave its kernel; first reorder a spatial loop outside {loop}", loop)

    loops, renamed = clone_loops(nest, [inner for inner in around[depth:] if inner.var in block.spatial_vars])
    value = identity(compute.reducer, compute.body.dtype)
    init = Block(
        Compute(nest.names.fresh(f"{block.name}_init"), compute.output, compute.axes, value),
        {axis: block.bindings[axis].substitute(renamed) for axis in compute.axes},
        cloned_guards(block, around[depth:], renamed),
        role="init",
    )
    attach(*place_of(loop), chain(loops, [init]))
    block.role = "update"
    return init


@primitive(inputs={"loop": Loop})
def rfactor(nest: Nest, loop: Loop, factor_axis: int) -> Block:
    """Keep one partial result for each iteration of the reduce loop `loop`, which becomes spatial.

    Returns the block of partial results, whose new dimension is at `factor_axis`. The original block
    moves to a kernel of its own, where it combines them.

    for k_1:                          ->   for k_1:
        for k_2: s[] += x[...]                 for k_2: s_rf[k_1] += x[...]
                                           for k: s[] += s_rf[k]
    """
    reductions = [block for block in blocks_under(loop) if loop.var in block.reduce_vars]
    if len(reductions) != 1:
        raise Refusal(f"choose a loop that reduces exactly one block; {loop} reduces {len(reductions)}", loop)
    block = reductions[0]
    compute, rank = block.compute, len(block.compute.axes)
    require_unfused(nest, block)
    if not isinstance(factor_axis, int) or not -rank - 1 <= factor_axis <= rank:
        raise Refusal(f"give a factor_axis in {-rank - 1}..{rank}, not {factor_axis!r}", block)
    position = factor_axis % (rank + 1)

    names = Names(axis.name for axis in compute.axes)
    reduce_vars = [outer.var for outer in loops_around(block) if outer.var in block.reduce_vars]
    axis_of = {var: Var(names.fresh(var.name), var.extent) for var in reduce_vars}
    renamed = {var: axis.index for var, axis in axis_of.items()}
    old_axes = {axis: block.bindings[axis].substitute(renamed) for axis in compute.reduce_axes}
    domain = substitute_guards(compute.domain, old_axes)
    domain += substitute_guards(block.reduce_guards, renamed)

    factored = axis_of[loop.var]
    axes = (*compute.axes[:position], factored, *compute.axes[position:])
    name = nest.names.fresh(f"{block.name}_rf")
    extents = compute.output.extents
    output = Buffer.dense(name, (*extents[:position], factored.extent, *extents[position:]), compute.body.dtype)
    remaining = tuple(axis for axis in axis_of.values() if axis is not factored)
    partial = Compute(name, output, axes, substitute(compute.body, old_axes), remaining, compute.reducer, domain)
    bindings = {axis: block.bindings[axis] for axis in compute.axes}
    bindings |= {axis: var.index for var, axis in axis_of.items()}
    partials = Block(partial, bindings, block.spatial_guards, block.annotations, factored=(compute, old_axes))

    partials.intrinsic, block.intrinsic = block.intrinsic, None
    after = place_of(kernel_of(block))[1] + 1
    parent, slot = place_of(block)
    del parent.children[slot]
    attach(parent, slot, partials)
    block.compute = Compute(block.name, compute.output, compute.axes, partial.store, (factored,), compute.reducer)
    block.guards, block.annotations = (), {}
    nest.add_kernel(after, block)
    return partials
