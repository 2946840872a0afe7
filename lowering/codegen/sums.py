"""Long floating-point sums, which every emitter adds up in blocks.

Each addition rounds, so an accumulator that takes a million terms in a row loses most of the later ones. Past a limit
it therefore takes only a block of terms, and is then added to a total. What that addition rounds off is where the
next block starts (Kahan's method), so the error does not grow with the number of blocks.

This is no part of a schedule: it holds for every trace, whenever that was written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_autosched.lowering.codegen.plan import For, Statement, statements_in
from torch_autosched.lowering.ir.contraction import reuses_a_factor

# The most additions in a row. A matrix product has no time or registers to spare, and libraries allow it as many.
LONGEST_CHAIN = 64
LONGEST_PRODUCT_CHAIN = 1024


class Blocks(NamedTuple):
    """The accumulator is added to the total after so many `iterations` of `loop`, and when that ends."""

    loop: For
    iterations: int


def longest_chain(statement: Statement) -> int | None:
    """How many terms one of its accumulators may take in a row. None if their order changes nothing."""
    if statement.reducer != "add" or not statement.value.dtype.is_float:
        return None
    outermost = next((loop for loop in statement.loops if loop.var in statement.reduce_vars), None)
    in_the_same_loop = statements_in(outermost.body) if outermost else [statement]
    has_product = any(reuses_a_factor(other.block.compute) for other in in_the_same_loop)
    return LONGEST_PRODUCT_CHAIN if has_product else LONGEST_CHAIN


def blocks_for(loops: Sequence[For], longest: int | None) -> Blocks | None:
    """Where to cut the chain of an accumulator that takes one term in each iteration of these nested loops."""
    if longest is None:
        return None
    chain, inner_serial = 1, None
    for loop in reversed(loops):
        is_too_long = chain * loop.var.extent > longest
        if is_too_long and loop.kind == "serial":
            return Blocks(loop, max(1, longest // chain))
        if is_too_long and inner_serial:  # an unrolled loop has no place for a cut
            return Blocks(inner_serial, inner_serial.var.extent)
        chain *= loop.var.extent
        inner_serial = loop if loop.kind == "serial" else inner_serial
    return None
