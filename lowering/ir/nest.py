"""The loop nest that a schedule transforms. Each child of the root is one kernel."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from typing import Any

from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.printer import format_kernels
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.ir.tree import Block, Loop, LoopKind, Node, attach, blocks_under, chain, stem, walk
from torch_autosched.lowering.names import Names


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

    def format(self, marked: Collection[Node] = ()) -> str:
        """As text, with each of the `marked` nodes underlined."""
        return format_kernels(self.program, self.root.children, marked)

    def __str__(self) -> str:
        return self.format()

    __repr__ = __str__
