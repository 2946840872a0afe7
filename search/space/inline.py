"""The rule that inlines elementwise blocks wherever that repeats no costly work."""

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import is_cheap_to_repeat


class InlineElementwise:
    consumers_first = True  # inlining a consumer may leave its producer with a single reader

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node = sch.get(block)
        compute = node.compute
        if compute.reducer or node.output in sch.state.program.outputs:
            return [sch]
        readers = [user.compute for user in sch.state.consumers(node)]
        reads = sum(user.points for user in readers for load in user.loads if load.buffer == node.output)
        if reads <= compute.points or is_cheap_to_repeat(compute):
            sch.compute_inline(block)
        return [sch]
