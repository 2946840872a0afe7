"""Primitives that add buffers, and say where and how buffers are stored."""

from collections.abc import Sequence
from dataclasses import replace

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.expr import Buffer, Expr, Load, contiguous_strides, rewrite, substitute
from torch_autosched.lowering.ir.index import Var, ceil_div
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, blocks_under, detach, kernel_of, place_of
from torch_autosched.lowering.names import Names
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import require_movable, require_whole

SCOPES = ("local", "global")
_MOST_PADDING = 1 << 16


@primitive(inputs={"block": Block})
def cache_read(
    nest: Nest, block: Block, read_buffer_index: int, storage_scope: str, order: Sequence[int] | None = None
) -> Block:
    """Copy what one load of `block` reads into a new buffer, and return the block that copies.

    Loads count in the order in which they are printed. The copy has one dimension for each axis of `block`
    that the load uses; a "global" one stores them in `order`, outermost first. Place a "local" one with
    `compute_at`: it becomes a tile in Triton, and on the CPU a panel packed in the order it is read.
    """
    _require_scope(storage_scope, block)
    loads = block.compute.loads
    if not isinstance(read_buffer_index, int) or not 0 <= read_buffer_index < len(loads):
        names = ", ".join(f"{position} ({load.buffer.name})" for position, load in enumerate(loads))
        raise Refusal(f"read_buffer_index must be one of the block's loads: {names or 'it has none'}", block)
    load = loads[read_buffer_index]
    for producer in nest.producers(block):
        if producer.output == load.buffer and kernel_of(producer) is kernel_of(block):
            raise Refusal(f"{producer} is in the same kernel; cache before fusing them", producer)
    dims = list(range(sum(axis in load.vars for axis in block.compute.all_axes)))
    if order is not None and storage_scope == "local":
        raise Refusal("a local copy is stored in the order it is read; reorder the loops instead", block)
    if order is not None and not (isinstance(order, list) and sorted(order, key=str) == sorted(dims, key=str)):
        raise Refusal(f"order must be a permutation of {dims}", block)

    name = nest.names.fresh(f"{load.buffer.name}_{storage_scope}")
    copy, block.compute = _with_read_copy(block.compute, load, name, tuple(order or dims))
    stage = nest.add_kernel(place_of(kernel_of(block))[1], copy)
    stage.scope = storage_scope
    return stage


@primitive(inputs={"block": Block})
def cache_write(nest: Nest, block: Block, write_buffer_index: int, storage_scope: str) -> Block:
    """Make `block` write a new buffer of the type it computes in, and return the block that copies it out.

    Place the copy of a "local" buffer with `reverse_compute_at`.
    """
    _require_scope(storage_scope, block)
    _require_only_result(write_buffer_index, block)
    require_unfused(nest, block)
    name = nest.names.fresh(f"{block.name}_{storage_scope}")
    block.compute, copy = _with_write_copy(block.compute, name)
    stage = nest.add_kernel(place_of(kernel_of(block))[1] + 1, copy)
    stage.scope, stage.alignment = block.scope, block.alignment
    block.scope, block.alignment = storage_scope, ()
    return stage


@primitive(inputs={"block": Block})
def set_scope(nest: Nest, block: Block, buffer_index: int, storage_scope: str) -> None:
    """Keep the result of `block` inside its kernel ("local"), or in a workspace in memory ("global")."""
    _require_scope(storage_scope, block)
    _require_workspace(nest, block, buffer_index)
    block.scope = storage_scope


@primitive(inputs={"block": Block})
def storage_align(nest: Nest, block: Block, buffer_index: int, axis: int, factor: int, offset: int) -> None:
    """Pad the result of `block`, so that its stride along `axis` is `offset` modulo `factor`."""
    _require_workspace(nest, block, buffer_index)
    rank = len(block.output.shape)
    if nest.target.backend.lays_out_tiles and block.scope == "local":
        raise Refusal("the compiler lays out tiles itself; set_scope the buffer to 'global' first", block)
    if not all(isinstance(number, int) for number in (axis, factor, offset)) or not 0 <= offset < factor:
        raise Refusal("give integers, with 0 <= offset < factor", block)
    _limit_padding(block, factor)
    if not -rank <= axis < rank:
        raise Refusal(f"give an axis below {rank}, the rank of {block.output.name}", block)
    others = (entry for entry in block.alignment if entry[0] != axis % rank)
    block.alignment = (*others, (axis % rank, factor, offset))


@primitive(inputs={"block": Block, "axis": int, "factor": int})
def pack_layout(nest: Nest, block: Block, axis: int, factor: int) -> None:
    """Store the result of `block` in strips of `factor` along `axis`, with a strip's elements innermost.

    for j, k: t[j, k] = w[j, k]     ->   for j, k, j_1: t[j, k, j_1] = w[j * 16 + j_1, k]
    ... t[j, k] ...                      ... t[j // 16, k, j % 16] ...
    """
    _require_workspace(nest, block, 0)
    require_movable(nest, block)
    old, rank = block.compute, len(block.output.shape)
    if old.reducer or old.output.run_time or block.alignment:
        raise Refusal(f"{block} must be a plain copy of fixed size; cache_read its result and pack that", block)
    if blocks_under(kernel_of(block)) != [block]:
        raise Refusal(f"{block} shares its kernel; pack it before placing it", block)
    if not 0 <= axis < rank or factor < 1:
        raise Refusal(f"give an axis below {rank}, the rank of {block.output.name}, and a positive factor", block)
    _limit_padding(block, factor)
    consumers, position = nest.consumers(block), place_of(kernel_of(block))[1]
    block.compute = _in_strips(old, axis, factor)
    for consumer in consumers:
        consumer.compute = _reading_strips(consumer.compute, old.output, block.output, axis)
    detach(block)
    block.guards = ()
    nest.add_kernel(position, block)


def _limit_padding(block: Block, factor: int) -> None:
    if factor > max(_MOST_PADDING, block.output.span):
        raise Refusal(f"give a factor of at most {_MOST_PADDING:,}, as the padding would dwarf {block}", block)


def require_unfused(nest: Nest, block: Block) -> None:
    """A block that gains a successor in a later kernel must not be needed before then."""
    require_whole(block)
    for consumer in nest.consumers(block):
        if kernel_of(consumer) is kernel_of(block):
            raise Refusal(f"{consumer} reads {block} in the same kernel; do this before fusing them", consumer)


def _require_scope(scope: str, block: Block) -> None:
    if scope == "shared":
        raise Refusal(
            "use 'local', or annotate tma_loads: Triton fills shared memory itself, and a CPU has none", block
        )
    if scope not in SCOPES:
        raise Refusal(f"use one of the scopes {SCOPES}, not {scope!r}", block)


def _require_only_result(index: int, block: Block) -> None:
    if index != 0:
        raise Refusal(f"a block writes one buffer; use index 0, not {index!r}", block)


def _require_workspace(nest: Nest, block: Block, index: int) -> None:
    _require_only_result(index, block)
    if not block.is_producer:
        raise Refusal(f"{block} does not finish its buffer; use the block that updates it", block)
    if block.output in nest.program.outputs:
        raise Refusal(f"{block} is an output, stored as the caller expects; cache_write it first", block)


@remembered(1 << 10)
def _with_read_copy(compute: Compute, load: Load, name: str, order: tuple[int, ...]) -> tuple[Compute, Compute]:
    axes = tuple(axis for axis in compute.all_axes if axis in load.vars)
    strides = dict(zip(order, contiguous_strides(tuple(axes[dim].extent for dim in order))))
    shape = tuple(axis.extent for axis in axes)
    copy = Compute(name, Buffer(name, shape, tuple(map(strides.__getitem__, range(len(axes)))), load.dtype), axes, load)
    return copy, replace(compute, body=rewrite(compute.body, lambda leaf: copy.store if leaf is load else leaf))


@remembered(1 << 10)
def _with_write_copy(compute: Compute, name: str) -> tuple[Compute, Compute]:
    cached = replace(compute, output=Buffer.dense(name, compute.output.extents, compute.body.dtype))
    return cached, Compute(name, compute.output, compute.axes, cached.store)


@remembered(1 << 10)
def _in_strips(compute: Compute, dim: int, factor: int) -> Compute:
    """The last strip is filled whole, with arbitrary values past the end."""
    old, axis = compute.output, compute.axes[dim]
    strip = Var(axis.name, ceil_div(axis.extent, factor))
    lane = Var(Names(other.name for other in compute.axes).fresh(axis.name), factor)
    axes = (*compute.axes[:dim], strip, *compute.axes[dim + 1 :], lane)
    order = [*sorted(range(len(old.shape)), key=lambda n: -old.strides[n]), len(old.shape)]
    strides = dict(zip(order, contiguous_strides(tuple(axes[n].extent for n in order))))
    output = Buffer(old.name, tuple(a.extent for a in axes), tuple(strides[n] for n in range(len(axes))), old.dtype)
    return Compute(compute.name, output, axes, substitute(compute.body, {axis: strip.index * factor + lane.index}))


@remembered(1 << 10)
def _reading_strips(compute: Compute, old: Buffer, new: Buffer, dim: int) -> Compute:
    def leaf(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer != old:
            return node
        at, factor = node.indices, new.shape[-1]
        return Load(new, (*at[:dim], at[dim] // factor, *at[dim + 1 :], at[dim] % factor))

    return replace(compute, body=rewrite(compute.body, leaf))
