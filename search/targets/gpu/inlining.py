"""Inlining on a GPU, where loads have masks and a dot's factors are never packed."""

from __future__ import annotations

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.inlining import InlineElementwise, inlined
from torch_autosched.search.rules.traits import is_cheap_to_repeat, is_frozen, is_padding

_SHORT_SHARE = 64  # readers of each of a short vector's elements


class InlineIntoLoads(InlineElementwise):
    keeps_unpacking_apart = False

    def costs_nothing(self, nest: Nest, block: Block) -> bool:
        """Padding is only a load's mask, and a short vector is worked out once for each tile that broadcasts it."""
        compute = block.compute
        is_short = all(_SHORT_SHARE * compute.points <= user.compute.points for user in nest.consumers(block))
        is_read_once = not any(user.compute.reducer for user in nest.consumers(block))
        is_vector = is_short and is_read_once and not _follows_a_reduction(nest, block) and not is_frozen(nest, block)
        return is_padding(compute) or is_vector

    def for_prologue(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        """Inlined, it saves a pass over memory, but may keep the loads from running ahead of the dot."""
        node = sch.get(block)
        saves_a_pass = is_cheap_to_repeat(node.compute) and not _finishes_a_costly_step(sch.state, node)
        return [inlined(sch.copy(), block), sch] if saves_a_pass else [sch]


def _finishes_a_costly_step(nest: Nest, block: Block) -> bool:
    """Such as a gate's product with its activation. The activation needs a pass anyway, which can do both."""
    return any(
        not (other.compute.reducer or is_cheap_to_repeat(other.compute) or other.output in nest.program.outputs)
        and other.compute.points == block.compute.points
        and len(nest.consumers(other)) == 1
        for other in nest.producers(block)
    )


def _follows_a_reduction(nest: Nest, block: Block) -> bool:
    return any(other.compute.reducer or _follows_a_reduction(nest, other) for other in nest.producers(block))
