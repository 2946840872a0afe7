"""Primitives that merge a block into its neighbour by substitution, keeping every cast."""

from dataclasses import replace
from functools import lru_cache

from torch_autosched.lowering.ir.expr import Expr, Load, rewrite, substitute
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.region import invert
from torch_autosched.lowering.ir.tree import Block, detach, kernel_of
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import require_movable, require_whole


@primitive(inputs={"block": Block})
def compute_inline(nest: Nest, block: Block) -> None:
    """Replace each read of `block` by its expression, and remove it.

    for i: t[i] = x[i] + 1     ->   for i: y[i] = (x[i] + 1) * 2
    for i: y[i] = t[i] * 2
    """
    _require_inlinable(nest, block)
    require_movable(nest, block)
    for consumer in nest.consumers(block):
        consumer.compute = _inlined(block.compute, consumer.compute)
    detach(block)


@primitive(inputs={"block": Block})
def reverse_compute_inline(nest: Nest, block: Block) -> None:
    """Fold `block` into its last producer, whose loops and name stay, and remove it.

    for i_1, i_2: t[...] = x[...] + 1     ->   for i_1, i_2: y[...] = (x[...] + 1) * 2
    for i: y[i] = t[i] * 2
    """
    require_whole(block)
    if block.compute.reducer:
        raise Refusal(f"{block} is a reduction; use reverse_compute_at", block)
    if not (producers := nest.producers(block)):
        raise Refusal(f"{block} has no producer to be inlined into; use compute_inline", block)
    *others, producer = producers
    _require_inlinable(nest, producer)
    if nest.consumers(producer) != [block]:
        raise Refusal(f"{producer} has other consumers; use compute_inline on it", producer)
    if block.on_demand or any(other.on_demand for other in producers):
        raise Refusal(f"{block} or a producer was placed by compute_at; inline before placing", block)
    for other in others:
        if kernel_of(other) is kernel_of(producer):
            raise Refusal(f"{other} shares a kernel with {producer}; inline before placing", other, producer)
    reads = [load for load in block.compute.loads if load.buffer == producer.output]
    bindings = invert(reads[0], producer.store.indices) if len(reads) == 1 else None
    if bindings is None or any(axis.extent > 1 and axis not in bindings for axis in block.compute.axes):
        raise Refusal(f"{block} must read each element of {producer} once; use compute_inline on that", block)

    producer.compute = replace(_inlined(producer.compute, block.compute), name=producer.name)
    producer.bindings = {axis: bindings.get(axis, axis.index * 0) for axis in block.compute.axes}
    producer.scope, producer.alignment = block.scope, block.alignment
    detach(block)


def _require_inlinable(nest: Nest, block: Block) -> None:
    require_whole(block)
    if block.compute.reducer:
        raise Refusal(f"{block} is a reduction; fuse it with compute_at or reverse_compute_at", block)
    if block.output in nest.program.outputs:
        raise Refusal(f"{block} is an output and must be stored; use reverse_compute_at on its consumers", block)


@lru_cache(maxsize=1 << 10)
def _inlined(producer: Compute, consumer: Compute) -> Compute:
    def leaf(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer == producer.output:
            return substitute(producer.body, dict(zip(producer.axes, node.indices))).to(node.dtype)
        return node

    return replace(consumer, body=rewrite(consumer.body, leaf))
