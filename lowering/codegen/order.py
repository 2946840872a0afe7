"""What scans and writes ask of the order of loops and kernels. No primitive knows of them, so it is checked here."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import contiguous_strides
from torch_autosched.lowering.ir.index import Index, Var, weighted_sum


def place_in_sequence(statement: Statement, dims: Sequence[int]) -> Index:
    """How many elements come before the statement's own, along these dimensions of its result."""
    store = statement.store
    steps = contiguous_strides(tuple(store.buffer.shape[dim] for dim in dims))
    return weighted_sum(tuple((store.indices[dim], step) for dim, step in zip(dims, steps)))


def loops_in_sequence(statement: Statement, dims: Sequence[int], lanes: Sequence[Var]) -> list[For]:
    """Its loops that move along these dimensions. Together with the `lanes`, they must do so in order."""
    place = place_in_sequence(statement, dims)
    loops = [loop for loop in statement.loops if loop.var in place.vars]
    if parallel := next((loop for loop in loops if loop.kind == "parallel"), None):
        raise LoweringError(f"{statement.block} must go through loop {parallel.var.name} in order; keep it serial")
    moving = [var for var in (*(loop.var for loop in loops), *lanes) if var in place.vars]
    steps = [place.stride(var) or 0 for var in moving]
    if not all(outer > inner for outer, inner in pairwise([*steps, 0])):
        names = ", ".join(var.name for var in moving)
        raise LoweringError(
            f"{statement.block} must go through its elements in order, and the loops {names} do not; "
            "keep their order, and fuse them with no others"
        )
    return loops


def may_race(statement: Statement) -> bool:
    """Whether two iterations of a parallel loop may write to one place."""
    moving = place_in_sequence(statement, statement.write.colliding_dims).vars if statement.write else ()
    return any(loop.kind == "parallel" and loop.var in moving for loop in statement.loops)


def require_filled_destinations(launches: Sequence[Sequence[KernelPlan]]) -> None:
    """A write into a result may start only when all of that result is there."""
    unfinished = {s.store.buffer for kernels in launches for kernel in kernels for s in kernel.statements}
    for kernels in launches:
        statements = [statement for kernel in kernels for statement in kernel.statements]
        for statement in statements:
            if statement.write and statement.destination in unfinished:
                raise LoweringError(
                    f"{statement.block} writes into {statement.destination.name}, which an earlier kernel must have "
                    "finished; leave it in a later kernel"
                )
        unfinished -= {statement.store.buffer for statement in statements}
