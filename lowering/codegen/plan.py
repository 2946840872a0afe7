"""A nest as both emitters see it: statements over loop variables, in kernels, with storage decided.

Loops of one iteration are gone. Vector loops run in lockstep, so they sink into the statements under them
and become each statement's `tile`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from torch_autosched.lowering.codegen.simplify import assuming, rejoined
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Buffer, Expr, Gather, Load, accessed, gathers, loads, rewrite, substitute
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Var, substitute_guards
from torch_autosched.lowering.ir.intrinsic import Intrinsic, SummedTile, instruction_for, mismatch
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.scan import Scan
from torch_autosched.lowering.ir.tree import Block, LoopKind, Node, kernel_of, loops_around
from torch_autosched.lowering.ir.write import Write


@dataclass(eq=False)
class For:
    var: Var
    kind: LoopKind
    annotations: Mapping[str, Any] = field(default_factory=dict)
    grid_axis: int | None = None
    body: list[For | Statement] = field(default_factory=list)


@dataclass(eq=False)
class Statement:
    block: Block
    store: Load
    value: Expr
    guards: tuple[Guard, ...]  # where these fail there is no element to compute
    term_guards: tuple[Guard, ...]  # where these fail a reduction has no term to add
    loops: tuple[For, ...]
    tile: tuple[Var, ...]
    reduce_vars: frozenset[Var]
    skippable: tuple[Guard, ...] = ()  # where these fail the result is not needed, but is harmless
    place: Load | Gather | None = None  # where the `write` puts the result, in the place of `store`
    write: Write | None = None
    scan: Scan | None = None

    @property
    def destination(self) -> Buffer:
        return accessed(self.place or self.store).buffer

    @property
    def plain_store(self) -> Load | None:
        """Where its result goes, unless data decides that or the result is combined with what is there."""
        place = self.place or self.store
        is_plain = not (self.write and (self.write.reducer or self.write.in_order))
        return place if is_plain and isinstance(place, Load) else None

    @property
    def read_values(self) -> tuple[Expr, ...]:
        """Its value, and the positions that it writes at."""
        return self.value, *(self.place.args if isinstance(self.place, Gather) else ())

    @property
    def accesses(self) -> list[Load]:
        """Every element that it reads or writes."""
        read = (access for value in self.read_values for access in (*loads(value), *map(accessed, gathers(value))))
        return [accessed(self.place or self.store), *read]

    @property
    def reducer(self) -> str | None:
        return self.block.compute.reducer

    @property
    def summed_tile(self) -> SummedTile:
        return SummedTile(self.value, self.tile, self.reduce_vars, self.term_guards)

    def instruction(self, intrinsics: Sequence[Intrinsic]) -> Intrinsic | None:
        """The one of these that does its sum. Raises if it was tensorized, and later steps have spoilt that."""
        found = instruction_for(self.block, self.summed_tile, intrinsics)
        if found is None and (wanted := next((one for one in intrinsics if one.name == self.block.intrinsic), None)):
            reason = mismatch(wanted, self.summed_tile)
            raise LoweringError(f"{wanted.name} can no longer do {self.block}, so tensorize it later: {reason}")
        return found

    def substitute(self, values: Mapping[Var, Index]) -> None:
        self.store, self.value = self.store.substitute(values), substitute(self.value, values)
        self.place = self.place and cast(Load | Gather, substitute(self.place, values))
        self.guards = substitute_guards(self.guards, values)
        self.term_guards = substitute_guards(self.term_guards, values)
        self.skippable = substitute_guards(self.skippable, values)

    def restrict(self, var: Var, guards: tuple[Guard, ...]) -> None:
        """Add the guards that keep a padded `var` in its range."""
        if var in self.reduce_vars:
            self.term_guards = tuple(dict.fromkeys(self.term_guards + guards))
        else:
            self.guards = tuple(dict.fromkeys(self.guards + guards))

    def redirect(self, accesses: Mapping[Load, Load]) -> None:
        self.store = accesses.get(self.store, self.store)
        self.value = rewrite(self.value, lambda leaf: accesses.get(leaf, leaf) if isinstance(leaf, Load) else leaf)


Step = For | Statement


@dataclass(eq=False)
class KernelPlan:
    source: Node
    body: list[Step]
    statements: list[Statement]
    private: list[Buffer]  # written and read only here, and free to stay out of memory

    @property
    def loops(self) -> list[For]:
        return list(dict.fromkeys(loop for statement in self.statements for loop in statement.loops))

    def writers(self, buffer: Buffer) -> list[Statement]:
        return [statement for statement in self.statements if statement.store.buffer == buffer]

    def reads(self, buffer: Buffer) -> list[tuple[Statement, Load]]:
        return [(s, load) for s in self.statements for load in loads(s.value) if load.buffer == buffer]


def statements_in(steps: Sequence[Step]) -> Iterator[Statement]:
    for step in steps:
        yield from statements_in(step.body) if isinstance(step, For) else (step,)


def shared_loops(statements: Sequence[Statement]) -> tuple[For, ...]:
    return tuple(loops[0] for loops in zip(*(s.loops for s in statements)) if len(set(loops)) == 1)


def padded_stride(stride: int, dim: int, alignment: Sequence[tuple[int, int, int]]) -> int:
    return stride + sum((offset - stride) % factor for axis, factor, offset in alignment if axis == dim)


def plan(nest: Nest) -> list[KernelPlan]:
    kernels = []
    for root in nest.root.children:
        body = _steps(nest.program, root, ())
        kernels.append(KernelPlan(root, body, list(statements_in(body)), []))

    blocks = nest.blocks
    for block in (block for block in blocks if block.is_producer):
        users = [other for other in blocks if block.output in (other.output, *other.compute.reads)]
        home = kernel_of(block)
        is_private = block.output not in nest.program.outputs and all(kernel_of(u) is home for u in users)
        if block.scope == "local" and not is_private:
            raise LoweringError(
                f"{block.output.name} is local but used by two kernels; fuse them with compute_at or "
                "reverse_compute_at, or set_scope it to 'global'"
            )
        if is_private and block.scope != "global" and block.alignment and nest.target.backend.lays_out_tiles:
            raise LoweringError(
                f"{block.output.name} is a tile, which the compiler lays out; set_scope it to 'global' to pad it"
            )
        if is_private and block.scope != "global":
            kernels[nest.root.children.index(home)].private.append(block.output)
        elif block.alignment:
            _pad_workspace(block, kernels)
    return kernels


def _steps(program: Program, node: Node, around: tuple[For, ...]) -> list[Step]:
    if isinstance(node, Block):
        return [_statement(program, node, around)]
    if node.extent == 1 or node.kind == "vector":
        return [step for child in node.children for step in _steps(program, child, around)]
    loop = For(node.var, node.kind, node.annotations, node.grid_axis)
    loop.body = [step for child in node.children for step in _steps(program, child, (*around, loop))]
    return [loop]


def _statement(program: Program, block: Block, around: tuple[For, ...]) -> Statement:
    loops = loops_around(block)
    statement = Statement(
        block,
        block.store,
        substitute(block.compute.body, block.bindings),
        block.spatial_guards + block.store.run_time_bounds,
        block.reduce_guards + substitute_guards(block.compute.domain, block.bindings),
        around,
        tuple(loop.var for loop in loops if loop.kind == "vector" and loop.extent > 1 and block.uses(loop.var)),
        block.reduce_vars,
    )
    if write := program.write_of(block.output):
        statement.write, statement.place = write, write.place_of(block.store.indices)
    statement.scan = program.scan_of(block.output)
    if block.intrinsic and block.compute.reducer != "add":
        raise LoweringError(f"{block} was tensorized, and is no longer a sum; tensorize it later")
    if units := {loop.var: ZERO for loop in loops if loop.extent == 1}:
        statement.substitute(units)
    _simplify_loads(statement)
    return statement


def _simplify_loads(statement: Statement) -> None:
    def simplified(load: Load) -> Load:
        return Load(load.buffer, tuple(rejoined(assuming(index, statement.guards)) for index in load.indices))

    if changes := {load: new for load in loads(statement.value) if (new := simplified(load)) is not load}:
        statement.redirect(changes)


def padded_output(block: Block) -> Buffer:
    """As it lies in memory after `storage_align`."""
    old = block.output
    strides, stride = list(old.strides), 1
    for dim in sorted(range(len(strides)), key=lambda dim: (old.strides[dim], -dim)):
        strides[dim] = padded_stride(stride, dim, block.alignment)
        stride = strides[dim] * old.shape[dim]
    return Buffer.of(old.name, old.extents, strides, old.dtype)


def _pad_workspace(block: Block, kernels: Sequence[KernelPlan]) -> None:
    old, new = block.output, padded_output(block)
    for statement in (statement for kernel in kernels for statement in kernel.statements):
        accesses = (statement.store, *loads(statement.value))
        statement.redirect({load: Load(new, load.indices) for load in accesses if load.buffer == old})
