"""A partition while it is being made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from torch_autosched.graph.sizes import Sizes


@dataclass(eq=False)
class Draft:
    """A group so far. It will run where its last node stood, so it is open only until another group reads from it."""

    nodes: list[Node]
    has_product: bool = False
    has_reduction: bool = False
    is_cheap: bool = False  # a single operator, which costs little to compute several times
    is_copy: bool = False
    checks_inputs: bool = False  # such as positions to gather at, which must be in memory before it runs
    is_open: bool = True

    def take_in(self, producer: Draft, order: Mapping[Node, int]) -> None:
        self.nodes = sorted(producer.nodes + self.nodes, key=order.__getitem__)
        self.has_product |= producer.has_product
        self.has_reduction |= producer.has_reduction
        self.checks_inputs |= producer.checks_inputs
        self.is_copy &= producer.is_copy
        self.is_cheap = False


@dataclass
class Partition:
    sizes: Sizes
    constants: set[Node]
    frozen: set[Node]
    rules_used: set[str] = field(default_factory=set)
    products: set[Node] = field(default_factory=set)
    groups: list[list[Node]] = field(default_factory=list)
    base_of: dict[Node, Node] = field(default_factory=dict)  # for each view, the node that owns the memory
    reasons: dict[Node, str] = field(default_factory=dict)  # for each operator left to PyTorch, why

    def readers(self, node: Node) -> list[tuple[Node, Node]]:
        """Each node that reads this one's memory, with the view of it that it reads."""
        return [
            pair for user in node.users for pair in (self.readers(user) if user in self.base_of else [(user, node)])
        ]
