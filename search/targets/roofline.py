"""What a task cannot do without, for the least time that any kernel could take.

A roofline errs low, so that a task is never given up too early.
"""

from __future__ import annotations

from collections.abc import Callable

from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.program import FLOAT8_PRECISIONS, Compute
from torch_autosched.search.task import Task


def inputs_read_whole(task: Task) -> set[Buffer]:
    """The inputs that are read whole, and not just gathered from."""
    return {load.buffer for compute in task.program.computes for load in compute.loads} & set(task.program.inputs)


def product_flops(task: Task, flops_of: Callable[[Compute], int] = lambda product: 2 * product.points) -> int:
    """Only the largest product counts, since a causal mask halves the others' work."""
    products = filter(is_product, task.program.computes)
    return max((flops_of(product) // _packing(task, product) for product in products), default=0)


def _packing(task: Task, product: Compute) -> int:
    """Dot instructions take up to four bytes in the time of one wider value."""
    is_of_bytes = not product.body.dtype.is_float or task.program.precision in FLOAT8_PRECISIONS
    return 4 if is_of_bytes else 1
