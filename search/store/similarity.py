"""Which tasks are alike enough to learn from each other. Databases store this, so it must not change."""

from __future__ import annotations

from collections.abc import Sequence
from math import log

from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.program import Program


def likeness(program: Program) -> tuple[str, list[int]]:
    """Its family, whose members get the same sort of schedule, and the extents that tell those apart."""
    main = max(program.computes, key=lambda compute: compute.points * (1 + len(compute.operations)))
    extents = [[axis.extent for axis in axes if axis.extent > 1] for axes in (main.axes, main.reduce_axes)]
    products, narrowest = sum(map(is_product, program.computes)), min(b.dtype.bytes for b in program.inputs)
    family = products, main.reducer, *map(len, extents), narrowest, bool(program.frozen)
    return "/".join(map(str, family)), extents[0] + extents[1]


def distance(extents: Sequence[int], others: Sequence[int]) -> float:
    return sum(abs(log(a / b)) for a, b in zip(extents, others))
