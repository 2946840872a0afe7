"""Factors whose rows are not aligned, as with a vocabulary of 50,257, are loaded one element at a time and never ahead.

Where each element is used often enough, a copy with padded rows costs less than that.
"""

from math import prod

from torch_autosched.lowering.backends.triton.descriptors import has_aligned_rows
from torch_autosched.lowering.ir.expr import ALIGNMENT, Load
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.traits import by_stride

_LEAST_REUSE = 256  # products for each element that is copied
_LEAST_PRODUCTS = 1 << 28  # fewer are not worth another launch


def with_aligned_rows(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """The schedule with such copies if they may pay, and the schedule as it is."""
    compute, padded = sch.get(block).compute, sch.copy()
    wanted = [
        load for load in compute.loads if load.buffer in sch.state.program.inputs and _is_worth_padding(compute, load)
    ]
    for load in wanted:
        axes = [axis for axis in compute.all_axes if axis in load.vars]
        order = [axes.index(axis) for axis in by_stride(axes, load)]
        copy = padded.cache_read(block, padded.get(block).compute.loads.index(load), "global", order)
        padded.storage_align(copy, 0, order[-2], ALIGNMENT, 0)
    return [padded, sch] if wanted else [sch]


def _is_worth_padding(product: Compute, load: Load) -> bool:
    buffer = load.buffer
    is_matrix = all(index.as_var for index in load.indices) and not buffer.run_time and 1 in buffer.strides
    if (
        not is_matrix
        or sum(size > 1 for size in buffer.shape) < 2
        or buffer.dtype.bytes >= 4
        or has_aligned_rows(buffer)
    ):
        return False
    return product.points >= max(_LEAST_PRODUCTS, _LEAST_REUSE * prod(buffer.shape))
