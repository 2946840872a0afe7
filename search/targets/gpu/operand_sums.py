"""Sums down the columns of a product's operand, as a bias's gradient is beside that of the weights.

They get programs of their own in the product's launch, which find the operand in the cache while it is multiplied.
"""

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.columns import rows_as_one_loop, sums_down_columns
from torch_autosched.search.rules.steps import choose, extent, parallelize, powers_of_two
from torch_autosched.search.rules.traits import is_untouched

_TILE = 8192  # elements
_NARROWEST, _WIDEST = 16, 64  # columns of a program, which goes down all the rows and must not outlast the product's


def operand_sum(nest: Nest) -> Block | None:
    sums = (block for block in nest.blocks if is_untouched(block) and sums_down_columns(block.compute))
    return next((block for block in sums if not nest.producers(block) and not nest.consumers(block)), None)


def launched_together(sch: Schedule, product: BlockRV, block: BlockRV) -> Schedule:
    spatial, rows = rows_as_one_loop(sch, block)
    columns, units = extent(sch, spatial[-1]), gpu_of(sch.state.target).multiprocessors
    widths = powers_of_two(_NARROWEST, _WIDEST, columns)
    strip, lanes = sch.split(spatial[-1], [None, choose(sch, widths, next_power_of_two(max(1, columns // units)))])
    step, row = sch.split(rows, [None, min(_TILE // extent(sch, lanes), next_power_of_two(extent(sch, rows)))])
    sch.reorder(strip, step, row, lanes)
    for loop in (row, lanes):
        sch.vectorize(loop)
    parallelize(sch, [*spatial[:-1], strip])
    sch.join_launch(product, block)  # which comes first, so that its programs start at once
    return sch
