"""The primitive that makes one kernel of two independent ones, iteration by iteration."""

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Loop, attach, blocks_under, detach, place_of
from torch_autosched.lowering.schedule.instruction import Refusal, primitive


@primitive(inputs={"loop": Loop, "other": Loop})
def merge(nest: Nest, loop: Loop, other: Loop) -> None:
    """Move the body of `loop` to the end of `other`. Each must be its kernel's outermost, and they must be alike.

    for i in 4: a[i] = f(x[i, :])     ->   for i in 4:
    for j in 4: b[j] = g(x[j, :])              a[i] = f(x[i, :])
                                               b[i] = g(x[i, :])
    """
    if loop is other or loop.parent is not nest.root or other.parent is not nest.root:
        raise Refusal("give the outermost loops of two kernels; reorder first", loop, other)
    if (loop.extent, loop.kind, loop.grid_axis) != (other.extent, other.kind, other.grid_axis) or loop.annotations:
        raise Refusal(f"{loop} must have the extent and the kind of {other}, and no annotation", loop, other)
    for outer in (loop, other):
        for block in blocks_under(outer):
            if outer.var in block.reduce_vars or block.launched_with or block.busy:
                raise Refusal(f"{outer} reduces {block}, or its launch is shared or streamed; merge before that", block)
    moved, (first, last) = blocks_under(loop), sorted(place_of(outer)[1] for outer in (loop, other))
    if any(block.launched_with for kernel in nest.root.children[first : last + 2] for block in blocks_under(kernel)):
        raise Refusal("kernels near these share a launch; merge before join_launch", loop, other)
    kernels = (kernel for kernel in nest.root.children[first : last + 1] if kernel is not loop)
    for passed in (block for kernel in kernels for block in blocks_under(kernel)):
        if any(passed.output in b.compute.reads or b.output in (*passed.compute.reads, passed.output) for b in moved):
            raise Refusal(f"{passed} must keep its order with {loop}; merge only independent kernels", passed)
    for block in moved:
        block.substitute({loop.var: other.var.index})
    body = list(loop.children)
    detach(loop)
    for child in body:
        attach(other, len(other.children), child)
