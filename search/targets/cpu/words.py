"""Which of a processor's dot instructions a product gets. Each takes a word of neighbouring terms from both factors."""

from __future__ import annotations

from collections.abc import Collection

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.backends.cpu.words import BFLOAT16_PAIRS, INT8_QUADS, UINT8_INT8_QUADS
from torch_autosched.lowering.ir.contraction import narrowest, operands_of_product, summed_factors
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.intrinsic import Intrinsic
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.contraction import MatmulLoops, fastest_instruction
from torch_autosched.search.rules.traits import by_stride, largest_load


def needs_another_sign(sch: Schedule, block: BlockRV) -> bool:
    """Whether the processor's own instruction would take the two factors, were the left one's sign flipped."""
    compute, native = sch.get(block).compute, cpu_of(sch.state.target).multiplies_quads
    found, pair = fastest_instruction(sch, block), summed_factors(compute)
    if not (native and pair and found in (INT8_QUADS, UINT8_INT8_QUADS)) or found.name == native:
        return False
    left, right = map(narrowest, pair)
    if not (isinstance(left, Load) and isinstance(right, Load) and right.dtype is INT8_QUADS.operand):
        return False
    terms = compute.reduce_axes[-1]
    can_hold_words = right.offset.stride(terms) == 1 or right.buffer.name in sch.state.program.frozen
    return can_hold_words and terms.extent % found.depth == 0 and left.indices[-1].as_var is terms


def dot_for(sch: Schedule, loops: MatmulLoops, repacked: Collection[int]) -> Intrinsic | None:
    """Its factors must hold their terms side by side, but for the loads at the `repacked` positions."""
    compute, dot = sch.get(loops.block).compute, fastest_instruction(sch, loops.block)
    if dot is None or (dot is BFLOAT16_PAIRS and not cpu_of(sch.state.target).multiplies_pairs):
        return None
    if not all(isinstance(narrowest(factor), Load) for factor in operands_of_product(compute.body) or ()):
        return None
    innermost = by_stride(compute.reduce_axes, largest_load(compute))[-1]
    as_stored = [load for position, load in enumerate(compute.loads) if position not in repacked]
    steps = [step for load in as_stored for step in load.buffer.steps]
    fits = (
        not (loops.inner_depth or compute.domain or innermost.extent % dot.depth)
        and sch.get(loops.k).var in sch.get(loops.block).bindings[innermost].vars
        and all(load.offset.stride(innermost) == 1 for load in as_stored)
        and all(isinstance(step, int) and (step == 1 or step % dot.depth == 0) for step in steps)
    )
    return dot if fits else None
