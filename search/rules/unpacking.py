"""Factors that are never stored whole: weights that are widened from a few bits, and matrices picked from a stack."""

from __future__ import annotations

from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, gathers
from torch_autosched.lowering.ir.index import Div, Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.search.rules.traits import ancestors


def unpacks(nest: Nest, block: Block) -> bool:
    """Whether it is a step from such an input to a product, and leads nowhere else."""
    if not any(map(reads_packed, nest.program.computes)):
        return False
    steps = [other.compute for other in (block, *ancestors(nest, block))]
    is_elementwise = not any(compute.reducer for compute in steps)
    return is_elementwise and any(map(reads_packed, steps)) and _only_feeds_products(nest, block)


def reads_packed(compute: Compute) -> bool:
    is_shifted = "shr" in compute.operations
    matrices = (buffer for buffer in compute.reads if _is_matrix(buffer))
    has_codes = any(b.dtype.is_quantised or (b.dtype is DType.int32 and is_shifted) for b in matrices)
    return has_codes or any(_is_matrix(gather.table.buffer) for gather in gathers(compute.body))


def _is_matrix(buffer: Buffer) -> bool:
    return sum(size > 1 for size in buffer.shape) > 1


def _only_feeds_products(nest: Nest, block: Block) -> bool:
    def accepts(reader: Block) -> bool:
        if reader.compute.reducer:
            is_matrix_product = is_product(reader.compute) and len(reader.compute.reduce_axes) == 1
            return is_matrix_product and reader.compute.body.dtype.is_float
        return _only_feeds_products(nest, reader)

    return block.output not in nest.program.outputs and all(map(accepts, nest.consumers(block)))


def group_length(compute: Compute, axis: Var) -> int | None:
    """The longest run along the axis that shares one element of some load, as a group of weights does its scale."""
    atoms = (atom for load in compute.loads for index in load.indices for atom, _ in index.terms)
    return max((atom.divisor for atom in atoms if isinstance(atom, Div) and atom.operand.as_var is axis), default=None)
