"""Loops and blocks, the two sorts of node in a nest, and ways to walk and rearrange them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch_autosched.lowering.ir.expr import Buffer, Load
from torch_autosched.lowering.ir.index import Guard, Index, Var, substitute_guards, variables
from torch_autosched.lowering.ir.program import Compute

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


class Busy(NamedTuple):
    """So many programs have work for a block, and each takes at most so many steps. Only estimates rely on it."""

    programs: int
    steps: int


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
    intrinsic: str | None = None  # the name of the instruction that it was tensorized with
    launched_with: str | None = None  # the name of a block, whose kernel has one launch with this one's
    busy: Busy | None = None  # where its domain leaves much of its loops idle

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
