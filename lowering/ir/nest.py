"""The loop nest that a schedule transforms. Each child of the root is one kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Literal

from torch_autosched.lowering.ir.expr import Buffer, Load
from torch_autosched.lowering.ir.index import Guard, Index, Var, substitute_guards, variables
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.names import Names

LoopKind = Literal["serial", "unrolled", "parallel", "vector"]
# A decomposed reduction is an "init" and an "update". A rolling one also has a "rescale" before each update,
# and "running" blocks that read a maximum before it is finished.
Role = Literal["whole", "init", "update", "rescale", "running"]


@dataclass(eq=False, slots=True, repr=False)
class Loop:
    var: Var
    kind: LoopKind = "serial"
    children: list[Node] = field(default_factory=list)
    annotations: dict[str, Any] = field(default_factory=dict)
    grid_axis: int | None = None
    parent: Loop | None = None

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def extent(self) -> int:
        return self.var.extent

    def __repr__(self) -> str:
        return f"loop {self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Block:
    """A computation placed in the nest: each axis is bound to an index over the enclosing loops.

    A block computes each of its elements exactly once, unless it is `on_demand`: then it computes what its
    consumers need in each iteration of the loops that it shares with them, perhaps again and again.
    """

    compute: Compute
    bindings: dict[Var, Index]
    guards: tuple[Guard, ...] = ()
    annotations: dict[str, Any] = field(default_factory=dict)
    scope: str | None = None  # None: local if every reader is in the block's kernel
    alignment: tuple[tuple[int, int, int], ...] = ()  # (dimension, factor, offset) of padded strides
    on_demand: bool = False
    role: Role = "whole"
    factored: tuple[Compute, Mapping[Var, Index]] | None = None  # the reduction that it is part of, and those axes
    parent: Loop | None = None

    @property
    def name(self) -> str:
        return self.compute.name

    @property
    def output(self) -> Buffer:
        return self.compute.output

    @property
    def is_producer(self) -> bool:
        """Whether it is the one block that finishes its buffer."""
        return self.role not in ("init", "rescale")

    @property
    def store(self) -> Load:
        return self.compute.store.substitute(self.bindings)

    @property
    def spatial_vars(self) -> frozenset[Var]:
        return variables(map(self.bindings.__getitem__, self.compute.axes))

    @property
    def reduce_vars(self) -> frozenset[Var]:
        return variables(map(self.bindings.__getitem__, self.compute.reduce_axes))

    @property
    def reduce_guards(self) -> tuple[Guard, ...]:
        return tuple(guard for guard in self.guards if guard.index.vars & self.reduce_vars)

    @property
    def spatial_guards(self) -> tuple[Guard, ...]:
        return tuple(guard for guard in self.guards if not guard.index.vars & self.reduce_vars)

    def uses(self, var: Var) -> bool:
        return var in variables(self.bindings.values()) or any(var in guard.index.vars for guard in self.guards)

    def substitute(self, values: Mapping[Var, Index]) -> None:
        self.bindings = {axis: index.substitute(values) for axis, index in self.bindings.items()}
        self.guards = substitute_guards(self.guards, values)

    def __repr__(self) -> str:
        return f"block {self.name}"


Node = Loop | Block


def stem(name: str) -> str:
    return name.partition("_")[0]


def walk(node: Node) -> Iterator[Node]:
    """`node` and everything under it, in execution order."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Loop):
            stack += reversed(node.children)


def blocks_under(node: Node) -> list[Block]:
    blocks, stack = [], [node]  # not by `walk`: this is where a replay spends most of its time
    while stack:
        if isinstance(node := stack.pop(), Loop):
            stack += node.children
        else:
            blocks.append(node)
    return blocks[::-1]


def loops_around(node: Node) -> list[Loop]:
    """The enclosing loops, outermost first."""
    loops = []
    loop = node.parent
    while loop is not None and loop.parent is not None:
        loops.append(loop)
        loop = loop.parent
    return loops[::-1]


def kernel_of(node: Node) -> Node:
    return next(iter(loops_around(node)), node)


def attach(parent: Loop, position: int, node: Node) -> None:
    parent.children.insert(position, node)
    node.parent = parent


def place_of(node: Node) -> tuple[Loop, int]:
    assert node.parent is not None
    return node.parent, node.parent.children.index(node)


def chain(loops: Sequence[Loop], body: Iterable[Node]) -> Node:
    """Nest `loops` perfectly around `body`, and return the outermost node."""
    children = list(body)
    for loop in reversed(loops):
        loop.children = children
        for child in children:
            child.parent = loop
        children = [loop]
    return children[0]


def detach(node: Node) -> None:
    """Take `node` out of the nest, along with any loop that this leaves empty."""
    parent, position = place_of(node)
    del parent.children[position]
    node.parent = None
    if not parent.children and parent.parent is not None:
        detach(parent)


class Nest:
    def __init__(self, program: Program, target: Target) -> None:
        self.program = program
        self.target = target
        self.root = Loop(Var("root", 1))
        self.names = Names([*(b.name for b in program.inputs), *(c.name for c in program.computes)])
        self.analyses: dict[object, Any] = {}  # results that several askers share, until the next primitive
        for position, compute in enumerate(program.computes):
            self.add_kernel(position, compute)

    def new_loop(self, name: str, extent: int, kind: LoopKind = "serial") -> Loop:
        """A loop named after the axis that `name` is named after: `i`, then `i_1`, `i_2`, ..."""
        return Loop(Var(self.names.fresh(stem(name)), extent), kind)

    def add_kernel(self, position: int, source: Compute | Block) -> Block:
        """Insert a new or detached block at the root, under one serial loop for each axis."""
        block = source if isinstance(source, Block) else Block(source, {})
        axes = block.compute.all_axes
        loops = [self.new_loop(axis.name, axis.extent) for axis in axes]
        block.bindings = {axis: loop.var.index for axis, loop in zip(axes, loops)}
        attach(self.root, position, chain(loops, [block]))
        return block

    @property
    def blocks(self) -> list[Block]:
        return blocks_under(self.root)

    def producers(self, block: Block) -> list[Block]:
        return [other for other in self.blocks if other.output in block.compute.reads and other.is_producer]

    def consumers(self, block: Block) -> list[Block]:
        return [other for other in self.blocks if block.output in other.compute.reads]

    def __contains__(self, node: Node) -> bool:
        while node.parent is not None:
            node = node.parent
        return node is self.root

    def copy(self) -> tuple[Nest, dict[Node, Node]]:
        """An independent nest that shares the computations, and the copy of each node."""
        copies: dict[Node, Node] = {}
        for node in walk(self.root):
            copies[node] = twin = copy(node)
            twin.annotations = dict(node.annotations)
            if isinstance(twin, Loop):
                twin.children = []
            if node.parent is not None:
                parent = copies[node.parent]
                assert isinstance(parent, Loop)
                attach(parent, len(parent.children), twin)
        nest, root = copy(self), copies[self.root]
        assert isinstance(root, Loop)
        nest.root, nest.names, nest.analyses = root, self.names.copy(), {}
        return nest, copies

    def __str__(self) -> str:
        from torch_autosched.lowering.ir.printer import format_nest

        return format_nest(self)

    __repr__ = __str__
