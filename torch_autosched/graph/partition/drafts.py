"""A partition while it is being made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from torch_autosched.graph.nodes import is_same_view, value_of
from torch_autosched.graph.sizes import Sizes
from torch_autosched.graph.writes import conflict


@dataclass(eq=False)
class Draft:
    """A group so far. It will run where its last node stood, so it is open only until another group reads from it."""

    nodes: list[Node]
    has_product: bool = False
    has_reduction: bool = False
    is_cheap: bool = False  # a single operator, which costs little to compute several times
    is_copy: bool = False
    has_lookups: bool = False  # it gathers, or divides integers
    is_open: bool = True
    ends_apart: bool = False  # in a scan or a scatter, whose result is whole only when its kernel has ended

    def take_in(self, producer: Draft, order: Mapping[Node, int]) -> None:
        self.nodes = sorted(producer.nodes + self.nodes, key=order.__getitem__)
        self.has_product |= producer.has_product
        self.has_reduction |= producer.has_reduction
        self.has_lookups |= producer.has_lookups
        self.ends_apart |= producer.ends_apart
        self.is_copy &= producer.is_copy
        self.is_cheap = False


@dataclass
class Partition:
    sizes: Sizes
    constants: set[Node]
    frozen: set[Node]
    saves_launches: bool = False  # each kernel costs the target a launch, so even unrelated work is worth joining
    tables: dict[Node, set[Node]] = field(default_factory=dict)  # for each operator, the arguments it needs in memory
    positions: dict[Node, set[Node]] = field(default_factory=dict)  # and those that it gathers at
    unpacking: set[Node] = field(default_factory=set)  # the steps from quantised weights to their product
    rules_used: set[str] = field(default_factory=set)
    products: set[Node] = field(default_factory=set)
    groups: list[list[Node]] = field(default_factory=list)
    base_of: dict[Node, Node] = field(default_factory=dict)  # for each view, the node that owns the memory
    reasons: dict[Node, str] = field(default_factory=dict)  # for each operator left to PyTorch, why

    def owner(self, node: Node) -> Node:
        """The node whose memory this one is, or is a view of."""
        return self.base_of.get(node, node)

    def readers(self, node: Node) -> list[tuple[Node, Node]]:
        """Each node that reads this one's memory, with the view of it that it reads."""
        return [
            pair for user in node.users for pair in (self.readers(user) if user in self.base_of else [(user, node)])
        ]

    def is_disturbed(self, nodes: Sequence[Node], until: Node) -> bool:
        """Whether a write forbids these nodes to wait until that one has run."""
        later = nodes[0]
        while later is not until:
            later = later.next
            is_step = later.op == "call_function" and later not in self.base_of and later not in nodes
            if is_step and conflict([node for node in nodes if node < later], later):
                return True
        return False

    def hold_the_same(self, a: Node, b: Node) -> bool:
        """At every call. Two inputs that share memory in the example may not later."""
        return self.owner(a) is self.owner(b) and is_same_view(value_of(a), value_of(b))
