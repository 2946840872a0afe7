"""The primitive that lets independent kernels share one launch."""

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Node, blocks_under, kernel_of, place_of
from torch_autosched.lowering.schedule.instruction import Refusal, primitive


@primitive(inputs={"block": Block, "other": Block})
def join_launch(nest: Nest, block: Block, other: Block) -> None:
    """Launch the kernel of `block` together with the earlier one of `other`. Each keeps its own programs.

    parallel i in 32: q[...] = ...     ->   one launch of 40 programs, of which the first 32 compute q
    parallel i in 8: k[...] = ...
    """
    if not nest.target.backend.has_grid:
        raise Refusal(f"{nest.target.kind} runs all of a task's kernels in one call; leave this step out", block)
    kernels, ours = nest.root.children, blocks_under(kernel_of(block))
    first = end = place_of(kernel_of(other))[1]
    position = place_of(kernel_of(block))[1]
    if position <= first or any(member.launched_with for member in ours):
        raise Refusal(f"give an earlier kernel than that of {block}, and join each kernel only once", block, other)
    while first and _has_joined(kernels[first]):
        first -= 1
    while end + 1 < position and _has_joined(kernels[end + 1]):
        end += 1
    passed = {member for kernel in kernels[first:position] for member in blocks_under(kernel)}
    written = {member.output for member in ours}
    written |= {write.destination for write in nest.program.writes if write.source in written}
    for earlier in passed:
        if earlier.output in written or any(earlier in nest.producers(member) for member in ours):
            raise Refusal(f"{block} needs {earlier} to be finished; join only independent kernels", block, earlier)
    if position + 1 < len(kernels) and _has_joined(kernels[position + 1]):
        raise Refusal(f"other kernels have joined {block}; join each of them to the first", block)
    kernels.insert(end + 1, kernels.pop(position))
    block.launched_with = other.name


def _has_joined(kernel: Node) -> bool:
    return any(block.launched_with for block in blocks_under(kernel))
