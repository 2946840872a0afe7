"""Inlining on a GPU, where loads have masks and a dot's factors are never packed."""

from __future__ import annotations

from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.inlining import InlineElementwise, inlined
from torch_autosched.search.rules.traits import is_cheap_to_repeat, is_padding


class InlineIntoLoads(InlineElementwise):
    def costs_nothing(self, compute: Compute) -> bool:
        """Padding is only a load's mask."""
        return is_padding(compute)

    def for_prologue(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        """Inlined, it saves a pass over memory, but may keep the loads from running ahead of the dot."""
        return [inlined(sch.copy(), block), sch] if is_cheap_to_repeat(sch.get(block).compute) else [sch]
