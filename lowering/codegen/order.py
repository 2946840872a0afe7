"""What scans and writes ask of the order of loops and kernels. No primitive knows of them, so it is checked here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Buffer, Load, contiguous_strides, loads
from torch_autosched.lowering.ir.index import ZERO, Index, Var, weighted_sum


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


def require_reads_before_writes(launches: Sequence[Sequence[KernelPlan]], contested: Collection[Buffer]) -> None:
    """Each element of these inputs must be read, by all that need it, before it is overwritten."""
    placed = [(n, kernel, s) for n, kernels in enumerate(launches) for kernel in kernels for s in kernel.statements]
    for position, (launch, kernel, writer) in enumerate(placed):
        if not isinstance(writer.place, Load) or writer.destination not in contested:
            continue
        for other, (its_launch, its_kernel, reader) in enumerate(placed):
            reads = [load for load in loads(reader.value) if load.buffer == writer.destination]
            if reader is writer or its_launch < launch or not reads:
                continue
            shared = {loop.var for loop in reader.loops if loop in writer.loops}
            starts = {_start_of_tile(access, shared) for access in (*reads, writer.place)}
            if its_kernel is not kernel or other > position or len(starts) > 1:
                raise LoweringError(
                    f"{reader.block} needs {writer.destination.name} before {writer.block} overwrites it; "
                    "leave it in an earlier kernel, or before that block in the same tile"
                )


def _start_of_tile(access: Load, outer: Collection[Var]) -> Index:
    return access.offset.substitute({var: ZERO for var in access.offset.vars if var not in outer})
