"""Primitives that find blocks and loops."""

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop, blocks_under, loops_around
from torch_autosched.lowering.schedule.instruction import Refusal, primitive


@primitive(pure=True)
def get_block(nest: Nest, name: str) -> Block | Loop:
    """The block of that name, as `print(sch.mod)` shows it. The child blocks of "root" are all of them."""
    for block in nest.blocks:
        if block.name == name:
            return block
    if name == "root":
        return nest.root
    raise Refusal(f"no block is named {name!r}; use one of {', '.join(block.name for block in nest.blocks)}")


@primitive(inputs={"block": Block}, pure=True)
def get_loops(nest: Nest, block: Block) -> list[Loop]:
    """The loops around `block`, outermost first."""
    return loops_around(block)


@primitive(inputs={"block_or_loop": Block | Loop}, pure=True)
def get_child_blocks(nest: Nest, block_or_loop: Block | Loop) -> list[Block]:
    """The blocks under a loop, in execution order. Blocks do not nest, so a block has none."""
    return blocks_under(block_or_loop) if isinstance(block_or_loop, Loop) else []


@primitive(inputs={"block": Block}, pure=True)
def get_producers(nest: Nest, block: Block) -> list[Block]:
    """The blocks whose results `block` reads."""
    return nest.producers(block)


@primitive(inputs={"block": Block}, pure=True)
def get_consumers(nest: Nest, block: Block) -> list[Block]:
    """The blocks that read the result of `block`."""
    return nest.consumers(block)
