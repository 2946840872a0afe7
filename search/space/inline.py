"""The rule that inlines elementwise blocks wherever that repeats no costly work."""

from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.space.analysis import as_contraction, is_cheap_to_repeat, is_frozen


class InlineElementwise:
    consumers_first = True  # inlining a consumer may leave its producer with a single reader

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, nest = sch.get(block), sch.state
        compute = node.compute
        if compute.reducer or node.output in nest.program.outputs:
            return [sch]
        readers = [user.compute for user in nest.consumers(node)]
        reads = sum(user.points for user in readers for load in user.loads if load.buffer == node.output)
        if isinstance(compute.body, Load) and compute.body.dtype is node.output.dtype:
            sch.compute_inline(block)
        elif is_frozen(nest, node) and not all(is_frozen(nest, user) for user in nest.consumers(node)):
            pass  # it is computed once
        elif any(map(as_contraction, readers)):
            # A prologue. On the CPU it belongs where a panel is packed; on a GPU it may stall the loads' pipeline.
            if nest.target.is_triton and is_cheap_to_repeat(compute):
                (inlined := sch.copy()).compute_inline(block)
                return [inlined, sch]
        elif reads <= compute.points or is_cheap_to_repeat(compute):
            sch.compute_inline(block)
        return [sch]
