"""What rules ask about a computation. They go by its structure, never by its name."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from torch_autosched.lowering.codegen.bounds import as_guards
from torch_autosched.lowering.ir.expr import TRANSCENDENTAL, Load, Op, free_vars, gathers
from torch_autosched.lowering.ir.index import Size, Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, blocks_under, kernel_of, loops_around

COSTLY_OPERATIONS = 8
_COSTLY = frozenset((*TRANSCENDENTAL, "div", "sqrt"))
_CHEAP_OPERATIONS = 4
_LARGEST_WINDOW = 1024


def is_costly(compute: Compute) -> bool:
    return not _COSTLY.isdisjoint(compute.operations)


def cost_in_operations(compute: Compute) -> int:
    """Of one point, in simple operations such as additions."""
    return sum(COSTLY_OPERATIONS if name in _COSTLY else 1 for name in compute.operations)


def is_cheap_to_repeat(compute: Compute) -> bool:
    return not is_costly(compute) and len(compute.operations) <= _CHEAP_OPERATIONS


def is_padding(compute: Compute) -> bool:
    """Whether it copies a tensor into a border."""
    match compute.body:
        case Op("where", (test, Load() | Op("cast", (Load(),)), _)):
            return not compute.reducer and as_guards(test) is not None
    return False


def slides(compute: Compute) -> bool:
    """Whether it reduces over small windows: an index of its largest load moves with a result and with its terms."""
    results, terms = ({axis for axis in axes if axis.extent > 1} for axes in (compute.axes, compute.reduce_axes))
    is_small = prod(axis.extent for axis in terms) <= _LARGEST_WINDOW
    return is_small and any(index.vars & results and index.vars & terms for index in largest_load(compute).indices)


def is_frozen(nest: Nest, block: Block) -> bool:
    """Whether the block's result follows from frozen inputs alone."""
    inputs = [buffer for buffer in block.compute.reads if buffer in nest.program.inputs]
    if not nest.program.frozen or not all(buffer.name in nest.program.frozen for buffer in inputs):
        return False
    return bool(block.compute.reads) and all(is_frozen(nest, producer) for producer in nest.producers(block))


def ancestors(nest: Nest, block: Block) -> set[Block]:
    """The blocks whose results it needs, directly or not."""
    found, needed = set(), set(block.compute.reads)
    for other in reversed(nest.blocks):
        if other.output in needed and other is not block:
            found.add(other)
            needed.update(other.compute.reads)
    return found


def is_untouched(block: Block) -> bool:
    """Whether the block is alone in its kernel, under one plain loop for each axis."""
    loops = loops_around(block)
    return (
        blocks_under(kernel_of(block)) == [block]
        and all(loop.kind == "serial" for loop in loops)
        and {index.as_var for index in block.bindings.values()} == {loop.var for loop in loops}
    )


def largest_load(compute: Compute) -> Load:
    """The load that touches the most memory; the store, if there is no load."""
    moved_by = {load: load.offset.vars for load in compute.loads}
    moved_by |= {gather.table: free_vars(gather) for gather in gathers(compute.body)}
    sizes = {load: prod(var.extent for var in used if not isinstance(var, Size)) for load, used in moved_by.items()}
    return max(sizes, key=sizes.__getitem__, default=compute.store)


def by_stride(axes: Sequence[Var], access: Load) -> list[Var]:
    """The axes from the longest steps through `access` to the shortest. Those that take none come first."""
    return sorted(axes, key=lambda axis: (axis.extent > 1, -(access.offset.stride(axis) or 1 << 62)))


def final_store(nest: Nest, block: Block) -> Load:
    """Where the block's element ends up after its epilogue, which may give it another layout."""
    store = block.store
    while len(readers := nest.consumers(block)) == 1 and (later := _stored_by(readers[0].compute, store)):
        block, store = readers[0], later
    return store


def _stored_by(step: Compute, element: Load) -> Load | None:
    """Where an elementwise step puts what it makes of the element, if it reads by its own axes alone."""
    load = next((load for load in step.loads if load.buffer == element.buffer), None)
    if load is None or step.reducer or step.points != prod(element.buffer.shape):
        return None
    places = {index.as_var: place for index, place in zip(load.indices, element.indices) if index.as_var}
    is_placed = all(axis in places or axis.extent == 1 for axis in step.axes)
    return step.store.substitute(places) if is_placed else None
