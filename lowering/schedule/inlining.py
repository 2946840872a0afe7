"""Primitives that merge a block into its neighbour by substitution, keeping every cast, or that repeat it."""

from collections.abc import Sequence
from dataclasses import replace

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.expr import Expr, Load, rewrite, substitute
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.region import invert
from torch_autosched.lowering.ir.tree import Block, blocks_under, detach, kernel_of, place_of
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


@primitive(inputs={"block": Block, "consumers": list[Block]})
def recompute(nest: Nest, block: Block, consumers: Sequence[Block]) -> Block:
    """Give some `consumers` a copy of `block` for themselves, which can be placed in their kernel. Returns the copy.

    t = f(x); a = g(t); b = h(t)     ->   t = f(x); t_1 = f(x); a = g(t); b = h(t_1)
    """
    require_movable(nest, block)
    readers = set(nest.consumers(block))
    if not consumers or not readers.issuperset(consumers):
        raise Refusal(f"give one or more of the blocks that read {block}", block)
    if readers == set(consumers) and block.output not in nest.program.outputs:
        raise Refusal(f"they have {block} to themselves already; leave this step out", block)
    if block.on_demand or blocks_under(kernel_of(block)) != [block] or any(c.role != "whole" for c in consumers):
        raise Refusal(f"{block} or a consumer has been fused; do this before placing them", block)
    old, name = block.output, nest.names.fresh(block.name)
    new = replace(old, name=name)

    def redirected(leaf: Expr) -> Expr:
        return Load(new, leaf.indices) if isinstance(leaf, Load) and leaf.buffer == old else leaf

    for consumer in consumers:
        consumer.compute = replace(consumer.compute, body=rewrite(consumer.compute.body, redirected))
    return nest.add_kernel(place_of(kernel_of(block))[1] + 1, replace(block.compute, name=name, output=new))


def _require_inlinable(nest: Nest, block: Block) -> None:
    require_whole(block)
    if block.compute.reducer:
        raise Refusal(f"{block} is a reduction; fuse it with compute_at or reverse_compute_at", block)
    if block.output in nest.program.outputs:
        raise Refusal(f"{block} is an output and must be stored; use reverse_compute_at on its consumers", block)


@remembered(1 << 10)
def _inlined(producer: Compute, consumer: Compute) -> Compute:
    def leaf(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer == producer.output:
            return substitute(producer.body, dict(zip(producer.axes, node.indices))).to(node.dtype)
        return node

    return replace(consumer, body=rewrite(consumer.body, leaf))
