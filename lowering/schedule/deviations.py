"""The primitive that takes a variance in the same pass over memory as its mean.

It rests on one law. If a part of `n` values has the mean `m`, then for any centre `c`

    sum((x - c)²) = sum((x - m)²) + n * (m - c)²

Unlike the mean of the squares less the squared mean, it subtracts no large numbers.
"""

from dataclasses import replace
from math import prod

from torch_autosched.lowering.ir.contraction import written_factors
from torch_autosched.lowering.ir.expr import Expr, Load, Op, apply, const, free_vars, substitute
from torch_autosched.lowering.ir.index import substitute_guards
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, blocks_under, detach, kernel_of, place_of
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import require_movable


@primitive(inputs={"block": Block, "partial": Block})
def factor_deviations(nest: Nest, block: Block, partial: Block) -> list[Block]:
    """Take the sum of `(x - c)²` in `block` over the same parts as `partial`, which `rfactor` made of a sum of x.

    Returns new blocks that need nothing but `partial` and x: each part's count, unless all are alike, its mean, and
    its squared deviations from that. `block` combines them.
    """
    require_movable(nest, block)
    if block.on_demand or blocks_under(kernel_of(block)) != [block] or block.factored:
        raise Refusal(f"{block} shares its kernel, or is factored; do this before placing it", block)
    parts, old = partial.compute, block.compute
    if not partial.factored or parts.reducer != "add" or partial.role != "whole" or partial.on_demand:
        raise Refusal(f"{partial} must be the partial sums that rfactor returned, not yet moved", partial)
    whole, depth_of = partial.factored
    centre = centre_of_deviations(old, whole) if parts.body is substitute(whole.body, depth_of) else None
    if centre is None or len(parts.axes) != len(whole.axes) + 1:
        raise Refusal(f"choose a sum of (x - c) * (x - c), where {partial} sums that x; inline their producers", block)
    position = place_of(kernel_of(partial))[1]
    if position >= place_of(kernel_of(block))[1] or nest.producers(partial) != _finished_before(nest, partial):
        raise Refusal(f"{partial} must come before {block}, and share its kernel with no producer", partial)
    added: list[Compute] = []

    def add(suffix: str, body: Expr, is_sum: bool) -> Load:
        name = nest.names.fresh(f"{block.name}_{suffix}")
        compute = replace(parts, name=name, output=replace(parts.output, name=name), body=body)
        added.append(compute if is_sum else Compute(name, compute.output, parts.axes, body))
        return compute.store

    dtype = parts.body.dtype
    count = const(prod(axis.extent for axis in parts.reduce_axes), dtype)
    if parts.domain:
        count = add("count", const(1, dtype), is_sum=True)
    mean = add("mean", parts.store / (apply("max", count, 1) if parts.domain else count), is_sum=False)
    deviation = parts.body - mean
    squares = add("rf", deviation * deviation, is_sum=True)

    (part,) = (axis for axis in parts.axes if axis not in whole.axes)
    distance = mean - substitute(centre, {ours: theirs.index for ours, theirs in zip(old.axes, whole.axes)})
    between = count * distance * distance  # in this order, an empty part adds 0 however far its mean of 0 is
    combined = Compute(old.name, old.output, whole.axes, squares + between, (part,), "add")
    slot = place_of(kernel_of(block))[1]
    detach(block)
    block.compute, block.guards, block.annotations = combined, (), {}
    nest.add_kernel(slot, block)
    return [nest.add_kernel(position + 1 + number, compute) for number, compute in enumerate(added)]


def centre_of_deviations(squares: Compute, total: Compute) -> Expr | None:
    """The `c` of a sum of `(x - c)²` over the very terms x of `total`."""
    sizes = [([axis.extent for axis in c.reduce_axes], c.output.extents) for c in (squares, total)]
    if squares.reducer != "add" or total.reducer != "add" or sizes[0] != sizes[1]:
        return None
    renamed = {theirs: ours.index for ours, theirs in zip(squares.all_axes, total.all_axes)}
    match written_factors(squares.body):
        case (Op("sub", (value, centre)) as deviation, again) if again is deviation:
            has_its_terms = value is substitute(total.body, renamed)
            has_its_terms &= squares.domain == substitute_guards(total.domain, renamed)
            return centre if has_its_terms and free_vars(centre).isdisjoint(squares.reduce_axes) else None
    return None


def _finished_before(nest: Nest, block: Block) -> list[Block]:
    return [producer for producer in nest.producers(block) if kernel_of(producer) is not kernel_of(block)]
