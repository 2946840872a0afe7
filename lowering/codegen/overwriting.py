"""Whether a nest still works if a result is stored over an input, which saves that result's memory."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from torch_autosched.lowering.codegen.plan import Statement, plan, shared_loops
from torch_autosched.lowering.ir.expr import Buffer, Load, gathers, loads
from torch_autosched.lowering.ir.index import ZERO, Index, Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.write import Write


def stored_over(program: Program, result: Buffer, spent: Buffer) -> Program:
    """The blocks and loops stay, and so traces still apply. Only one that `can_overwrite` gives the right values."""
    compute = next(compute for compute in program.computes if compute.output == result)
    return replace(program, writes=(*program.writes, Write(result, compute.axes, Load(spent, compute.store.indices))))


def can_overwrite(nest: Nest, result: Buffer, spent: Buffer) -> bool:
    """Whether each element of `spent` is read, by all that need it, before that of `result` is stored."""
    program = nest.program
    if (result.extents, result.steps, result.dtype) != (spent.extents, spent.steps, spent.dtype):
        return False
    computes = [*program.computes, *(block.compute for block in nest.blocks)]  # as defined, and as scheduled
    if any(result in compute.reads or (compute.reducer and compute.output == result) for compute in computes):
        return False
    if program.writes or program.scan_of(result):
        return False
    if any(block.launched_with for block in nest.blocks):
        return False
    statements = [statement for kernel in plan(nest) for statement in kernel.statements]
    writers = [statement for statement in statements if statement.store.buffer == result]
    if len(writers) != 1:
        return False
    (writer,) = writers
    if not all(loop.var in writer.store.vars for loop in writer.loops):  # it would store an element twice
        return False
    position = statements.index(writer)
    if any(_reads_of(spent, later) for later in statements[position + 1 :]):
        return False
    if any(read != [*writer.store.indices] for read in _reads_of(spent, writer)):
        return False
    earlier = ((reader, read) for reader in statements[:position] for read in _reads_of(spent, reader))
    return all(_stays_in_its_box(read, reader, writer) for reader, read in earlier)


def _reads_of(buffer: Buffer, statement: Statement) -> list[list[Index | None]]:
    """The indices of each, with None where that comes from data."""
    found: list[list[Index | None]] = [[*load.indices] for load in loads(statement.value) if load.buffer == buffer]
    for gather in (gather for gather in gathers(statement.value) if gather.table.buffer == buffer):
        found.append([None if dim in gather.dims else index for dim, index in enumerate(gather.table.indices)])
    return found


def _stays_in_its_box(read: list[Index | None], reader: Statement, writer: Statement) -> bool:
    """Whether, in each iteration of the loops around both, it takes only elements that the same iteration stores."""
    outer = {loop.var for loop in shared_loops([reader, writer])}
    for ours, theirs in zip(read, writer.store.indices):
        if outer.isdisjoint(theirs.vars):
            continue  # the iteration stores all of this dimension
        if ours is None:
            return False
        start = _at_the_start(theirs, outer)
        read_range, stored_range = ours - start, theirs - start
        if not outer.isdisjoint(read_range.vars | stored_range.vars) or not _has_no_gaps(stored_range):
            return False
        if read_range.lo < stored_range.lo or read_range.hi > stored_range.hi:
            return False
    return True


def _at_the_start(index: Index, outer: Collection[Var]) -> Index:
    return index.substitute({var: ZERO for var in index.vars if var not in outer})


def _has_no_gaps(index: Index) -> bool:
    reach = 1
    for atom, step in sorted(index.terms, key=lambda term: term[1]):
        if not isinstance(atom, Var) or step != reach:
            return False
        reach *= atom.extent
    return True
