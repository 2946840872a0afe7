"""Linear layers on one operand are *siblings*. Two that feed one epilogue, as gate and up do, are *twins*."""

from torch_autosched.lowering.ir.contraction import as_contraction, flat_factors, is_product
from torch_autosched.lowering.ir.expr import gathers
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.search.rules.traits import ancestors, is_untouched


def is_linear_layer(block: Block) -> bool:
    compute = block.compute
    return (
        is_product(compute) and len(compute.axes) == 2 and len(compute.reduce_axes) == 1 and compute.axes[1].extent > 1
    )


def _picks_its_weights(block: Block) -> bool:
    """Whether it is a batch of linear layers, as the tiles of a mixture's experts are."""
    return as_contraction(block.compute) is not None and any(gathers(block.compute.body))


def are_siblings(nest: Nest, a: Block, b: Block) -> bool:
    """Whether `b` is untouched, shares its left operand with `a`, and neither needs the other's result."""
    if a is b or not (is_untouched(b) and all(is_linear_layer(one) or _picks_its_weights(one) for one in (a, b))):
        return False
    is_independent = a not in ancestors(nest, b) and b not in ancestors(nest, a)
    return is_independent and flat_factors(a.compute.body)[0] is flat_factors(b.compute.body)[0]


def are_twins(nest: Nest, a: Block, b: Block) -> bool:
    """Of two siblings."""
    is_read_with = any({a, b} <= ancestors(nest, other) for other in nest.blocks)
    return is_read_with and a.output.shape == b.output.shape
