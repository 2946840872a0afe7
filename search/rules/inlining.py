"""The rule that inlines elementwise blocks wherever that repeats no costly work."""

from __future__ import annotations

from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.traits import is_cheap_to_repeat, is_frozen
from torch_autosched.search.rules.unpacking import unpacks
from torch_autosched.search.rules.updates import is_new_value


class InlineElementwise:
    keeps_unpacking_apart = True  # from a contraction, whose rule then places it

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, nest = sch.get(block), sch.state
        compute = node.compute
        if compute.reducer or node.output in nest.program.outputs or is_new_value(nest, node):
            return [sch]
        readers = [user.compute for user in nest.consumers(node)]
        is_copy = isinstance(compute.body, Load) and compute.body.dtype is node.output.dtype
        if is_copy and _transposes(compute) and any(map(_has_windows, readers)):
            return [sch, inlined(sch.copy(), block)]  # the copy makes every window's reads contiguous
        if is_copy or self.costs_nothing(nest, node):
            return [inlined(sch, block)]
        if unpacks(nest, node):
            return [sch] if self.keeps_unpacking_apart and any(map(as_contraction, readers)) else [inlined(sch, block)]
        if is_frozen(nest, node) and not all(is_frozen(nest, user) for user in nest.consumers(node)):
            return [sch]  # left apart, it is computed only once
        if any(map(as_contraction, readers)):
            return self.for_prologue(sch, block)
        reads = sum(user.points for user in readers for load in user.loads if load.buffer == node.output)
        return [inlined(sch, block) if reads <= compute.points or is_cheap_to_repeat(compute) else sch]

    def costs_nothing(self, nest: Nest, block: Block) -> bool:
        """Whether this target's loads can do it on the way."""
        return False

    def for_prologue(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        """The choices for a block that a contraction reads. By default that contraction's rule places it."""
        return [sch]


def inlined(sch: Schedule, block: BlockRV) -> Schedule:
    sch.compute_inline(block)
    return sch


def _transposes(copy: Compute) -> bool:
    return any(copy.store.offset.stride(axis) == 1 != copy.loads[0].offset.stride(axis) for axis in copy.axes)


def _has_windows(compute: Compute) -> bool:
    return as_contraction(compute) is not None and sum(axis.extent > 1 for axis in compute.reduce_axes) > 1
