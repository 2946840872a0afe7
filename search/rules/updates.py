"""Tasks that overwrite inputs which their other outputs need, as an optimizer's step does.

Their writes are plain copies at the end. So a tile is right if it goes through all the blocks in their order.
"""

from contextlib import suppress

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import attach_epilogue
from torch_autosched.search.rules.traits import is_untouched


def is_new_value(nest: Nest, block: Block) -> bool:
    """If it were inlined into its write, it would read what the writes before that one have changed."""
    program = nest.program
    return bool(program.contested_inputs) and any(program.write_of(user.output) for user in nest.consumers(block))


def attach_followers(sch: Schedule, block: BlockRV, loop: LoopRV) -> None:
    """Move under `loop` what can follow an elementwise block tile by tile: its epilogue, or the rest of its update."""
    nest, shape = sch.state, sch.get(block).output.shape
    if not nest.program.contested_inputs:
        attach_epilogue(sch, block, loop)
        return
    for other in nest.blocks[nest.blocks.index(sch.get(block)) + 1 :]:
        if other.output.shape == shape and is_untouched(other):
            with suppress(ScheduleError):
                sch.compute_with(sch.get_block(other.name), loop)
