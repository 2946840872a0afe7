"""Linear layers on one operand are *siblings*. Two that feed one epilogue, as gate and up do, are *twins*."""

from torch_autosched.lowering.ir.contraction import flat_factors, is_product
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.search.rules.traits import ancestors, is_untouched


def is_linear_layer(block: Block) -> bool:
    compute = block.compute
    return (
        is_product(compute) and len(compute.axes) == 2 and len(compute.reduce_axes) == 1 and compute.axes[1].extent > 1
    )


def are_siblings(nest: Nest, a: Block, b: Block) -> bool:
    """Whether `b` is untouched, shares its left operand with `a`, and neither needs the other's result."""
    if a is b or not (is_untouched(b) and is_linear_layer(a) and is_linear_layer(b)):
        return False
    is_independent = a not in ancestors(nest, b) and b not in ancestors(nest, a)
    return is_independent and flat_factors(a.compute.body)[0] is flat_factors(b.compute.body)[0]


def are_twins(nest: Nest, a: Block, b: Block) -> bool:
    """Of two siblings."""
    is_read_with = any({a, b} <= ancestors(nest, other) for other in nest.blocks)
    return is_read_with and a.output.shape == b.output.shape
