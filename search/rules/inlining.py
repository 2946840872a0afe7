"""The rule that inlines elementwise blocks wherever that repeats no costly work."""

from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.traits import as_contraction, is_cheap_to_repeat, is_frozen, is_padding


class InlineElementwise:
    consumers_first = True  # inlining a consumer may leave its producer with a single reader

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        node, nest = sch.get(block), sch.state
        compute = node.compute
        if compute.reducer or node.output in nest.program.outputs:
            return [sch]
        readers = [user.compute for user in nest.consumers(node)]
        reads = sum(user.points for user in readers for load in user.loads if load.buffer == node.output)
        is_copy = isinstance(compute.body, Load) and compute.body.dtype is node.output.dtype
        if is_copy and _transposes(compute) and any(map(_has_windows, readers)):
            return [sch, _inlined(sch.copy(), block)]  # the copy makes every window's reads contiguous
        if is_copy or (nest.target.is_triton and is_padding(compute)):
            sch.compute_inline(block)
        elif is_frozen(nest, node) and not all(is_frozen(nest, user) for user in nest.consumers(node)):
            pass  # it is computed once
        elif any(map(as_contraction, readers)):
            # A prologue. On the CPU it belongs where a panel is packed; on a GPU it may stall the loads' pipeline.
            if nest.target.is_triton and is_cheap_to_repeat(compute):
                return [_inlined(sch.copy(), block), sch]
        elif reads <= compute.points or is_cheap_to_repeat(compute):
            sch.compute_inline(block)
        return [sch]


def _inlined(sch: Schedule, block: BlockRV) -> Schedule:
    sch.compute_inline(block)
    return sch


def _transposes(copy: Compute) -> bool:
    return any(copy.store.offset.stride(axis) == 1 != copy.loads[0].offset.stride(axis) for axis in copy.axes)


def _has_windows(compute: Compute) -> bool:
    return as_contraction(compute) is not None and sum(axis.extent > 1 for axis in compute.reduce_axes) > 1
