"""The primitive that changes whether an 8-bit factor has a sign, as dot instructions take only some mixtures."""

from __future__ import annotations

from dataclasses import replace

from torch_autosched.lowering.ir.contraction import narrowest, summed_factors
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Load, free_vars
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute, define
from torch_autosched.lowering.ir.tree import Block, kernel_of, place_of
from torch_autosched.lowering.schedule.caches import require_unfused
from torch_autosched.lowering.schedule.instruction import Refusal, primitive

_SHIFTS = {DType.int8: (128, DType.uint8), DType.uint8: (-128, DType.int8)}


@primitive(inputs={"block": Block})
def flip_sign(nest: Nest, block: Block, read_buffer_index: int) -> list[Block]:
    """Read a factor that is int8 as uint8, or the reverse. Returns three new blocks, and the sums stay exact.

    s[i, j] += a[i, k] * b[k, j]   ->   u[i, k] = a[i, k] + 128
                                        c[j] += b[k, j]
                                        t[i, j] += u[i, k] * b[k, j]
                                        s[i, j] = t[i, j] - c[j] * 128
    """
    require_unfused(nest, block)
    compute, pair = block.compute, summed_factors(block.compute)
    if pair is None or compute.body.dtype.is_float:
        raise Refusal(f"{block} must add up products of 8-bit integers in int32; choose a block that does", block)
    flippable = {compute.loads.index(load): load for load in map(narrowest, pair) if isinstance(load, Load)}
    if not isinstance(read_buffer_index, int) or read_buffer_index not in flippable:
        raise Refusal(f"read_buffer_index must be a load that is a whole factor: one of {list(flippable)}", block)
    if any(kernel_of(producer) is kernel_of(block) for producer in nest.producers(block)):
        raise Refusal(f"{block} shares its kernel with a producer; flip_sign before placing", block)
    load = flippable[read_buffer_index]
    side = list(map(narrowest, pair)).index(load)
    other, (shift, dtype), source = pair[1 - side], _SHIFTS[load.dtype], load.buffer

    name = nest.names.fresh(f"{source.name}_{dtype}")
    flipped = define(name, source.extents, lambda *at: source[at].to(DType.int32) + shift, dtype=dtype)
    factors = [other, other]
    factors[side] = Load(flipped.output, load.indices).to(DType.int32)

    used = free_vars(other).union(*(guard.index.vars for guard in compute.domain))
    kept = {axis: size for axis, size in zip(compute.axes, compute.output.extents) if axis in used}
    name = nest.names.fresh(f"{block.name}_excess")
    excess = replace(compute, name=name, output=Buffer.dense(name, [*kept.values()], DType.int32))
    excess = replace(excess, axes=tuple(kept), body=other)

    sums = Buffer.dense(nest.names.fresh(f"{block.name}_shifted"), compute.output.extents, DType.int32)
    block.compute = replace(compute, output=sums, body=factors[0] * factors[1])
    name = nest.names.fresh(f"{block.name}_unshift")
    correction = Compute(name, compute.output, compute.axes, block.compute.store - excess.store * shift)

    place = place_of(kernel_of(block))[1]
    last = nest.add_kernel(place + 1, correction)
    last.scope, last.alignment, block.scope, block.alignment = block.scope, block.alignment, None, ()
    return [nest.add_kernel(place, flipped), nest.add_kernel(place + 1, excess), last]
