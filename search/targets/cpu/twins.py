"""Twins on the CPU: a thread computes a block of each, and stores only what the epilogue makes of the two."""

from torch_autosched.lowering.ir.contraction import flat_factors
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.siblings import are_siblings, are_twins


def with_twin(sch: Schedule, block: BlockRV) -> tuple[BlockRV, BlockRV | None]:
    """The block to tile, and the twin that is to share its loops, if there is one that the same tiles suit.

    The later of the two is tiled, since all that either reads is finished before its kernel.
    """
    nest, first = sch.state, sch.get(block)
    for later in nest.blocks[nest.blocks.index(first) + 1 :]:
        if are_siblings(nest, first, later) and are_twins(nest, first, later) and _can_share(nest, first, later):
            return sch.get_block(later.name), block
    return block, None


def _can_share(nest: Nest, first: Block, later: Block) -> bool:
    def outline(block: Block) -> list[object]:
        compute, frozen = block.compute, nest.program.frozen
        loads = [(load.dtype, load.offset, load.buffer.name in frozen) for load in compute.loads]
        return [loads, compute.operations, compute.domain, compute.output.dtype]

    can_wait = all(nest.blocks.index(reader) > nest.blocks.index(later) for reader in nest.consumers(first))
    are_internal = not {first.output, later.output} & set(nest.program.outputs)
    is_plain = len(flat_factors(first.compute.body)) == 2  # regrouping more would put a reader between the two
    return can_wait and are_internal and is_plain and outline(first) == outline(later)
