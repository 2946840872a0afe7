"""Primitives that put a sum of products on a hardware instruction."""

from __future__ import annotations

from dataclasses import replace

from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.expr import Buffer, free_vars
from torch_autosched.lowering.ir.intrinsic import Intrinsic, SummedTile, can_sum_in, mismatch
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, Loop, blocks_under, kernel_of, loops_around, place_of
from torch_autosched.lowering.schedule.caches import require_unfused
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.loops import vectorize
from torch_autosched.lowering.schedule.placement import require_whole


@primitive(inputs={"block": Block})
def regroup(nest: Nest, block: Block) -> list[Block]:
    """Write each term as a factor along the rows times a factor along the columns.

    Factors that are the same in every term move to a new block, which is returned, and which multiplies the sum.

    s[i, j] += a[i, k] * b[k, j] * w[k] * 0.5   ->   t[i, j] += (a[i, k] * w[k]) * b[k, j]
                                                     s[i, j] = t[i, j] * 0.5
    """
    require_whole(block)
    compute, shape = block.compute, as_contraction(block.compute)
    if shape is None:
        raise Refusal(f"{block} has no two groups of factors that are both reused; inline its producers first", block)
    if shape.is_as_written:
        raise Refusal(f"{block} is in that form already; leave this step out", block)
    if shape.scale is None:
        block.compute = replace(compute, body=shape.left * shape.right)
        return []

    require_unfused(nest, block)
    if any(kernel_of(producer) is kernel_of(block) for producer in nest.producers(block)):
        raise Refusal(f"{block} shares its kernel with a producer; regroup before placing", block)
    sums = Buffer.dense(nest.names.fresh(f"{block.name}_unscaled"), compute.output.extents, compute.body.dtype)
    block.compute = replace(compute, output=sums, body=shape.left * shape.right)
    name = nest.names.fresh(f"{block.name}_scale")
    scaling = Compute(name, compute.output, compute.axes, block.compute.store * shape.scale)
    stage = nest.add_kernel(place_of(kernel_of(block))[1] + 1, scaling)
    stage.scope, stage.alignment = block.scope, block.alignment
    block.scope, block.alignment = None, ()
    return [stage]


@primitive(inputs={"loop": Loop, "intrinsic": str})
def tensorize(nest: Nest, loop: Loop, intrinsic: str) -> None:
    """Put the loops from `loop` inwards on one of the instructions in `target.intrinsics`.

    They become vectorized. If later steps leave a tile that the instruction does not take, the kernel cannot be built.
    """
    instruction = next((one for one in nest.target.backend.intrinsics if one.name == intrinsic), None)
    if instruction is None:
        listed = ", ".join(nest.target.intrinsics) or "none, so vectorize the loops"
        raise Refusal(f"{nest.target.kind} has no instruction {intrinsic!r}; it has {listed}", loop)
    if nest.program.precision not in instruction.precisions:
        raise Refusal(f"{intrinsic} rounds more than this task allows; choose another instruction", loop)
    block, *others = blocks_under(loop)
    if others or block.compute.reducer != "add":
        raise Refusal(f"{loop} must hold one block, which sums; choose an inner loop, or another block's", loop)
    around = loops_around(block)
    outside, inside = around[: around.index(loop)], around[around.index(loop) :]
    if any(outer.kind == "vector" and outer.extent > 1 for outer in outside):
        raise Refusal(f"a loop outside {loop} is vectorized; tensorize from that one", loop)

    compute = _as_operands_of(instruction, block.compute)
    if reason := mismatch(instruction, SummedTile.of(replace(block, compute=compute), inside)):
        raise Refusal(f"{intrinsic} cannot do {block}: {reason}", loop, block)
    for inner in inside:
        vectorize(nest, inner)
    block.compute, block.intrinsic = compute, intrinsic


def _as_operands_of(instruction: Intrinsic, compute: Compute) -> Compute:
    """The same sum, regrouped and in the accumulator's type as far as that needs no new block and changes no result."""
    if (shape := as_contraction(compute)) is None:
        return compute
    left, right = shape.left, shape.right
    if shape.scale is not None:
        if not free_vars(shape.scale).isdisjoint(shape.columns):
            left, right = right, left
        left = left * shape.scale
    if can_sum_in(compute, instruction) and instruction.takes((left, right)):
        left, right = (instruction.as_operand(side).to(instruction.accumulator) for side in (left, right))
    return compute if (body := left * right) is compute.body else replace(compute, body=body)
