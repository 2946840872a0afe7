"""Writes to a graph's inputs, and the order that they impose on its other nodes."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from torch_autosched.graph.nodes import first_argument, is_mutation, shares_memory, storages

aten = torch.ops.aten
# For each operator that gives its first argument with some elements changed, the one that changes them in place.
IN_PLACE = {
    aten.copy.default: aten.copy_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_WRITING = frozenset(IN_PLACE.values())


def is_write(node: Node) -> bool:
    return node.target in _WRITING


def has_other_mutations(graph: Graph) -> bool:
    """Such as an assignment to `.data`. What the graph's nodes hold can then not be told from their values."""
    mutations = list(filter(is_mutation, graph.nodes))
    inputs = storages(graph.find_nodes(op="placeholder")) if mutations else set()
    return not all(is_write(node) and storages([first_argument(node)]) <= inputs for node in mutations)


def written_inputs(graph: Graph) -> list[int]:
    """Their positions."""
    written = storages(first_argument(node) for node in graph.nodes if is_write(node))
    return [n for n, node in enumerate(graph.find_nodes(op="placeholder")) if written & storages([node])]


def conflict(earlier: Iterable[Node], later: Node) -> bool:
    """Whether one side writes to memory that the other uses, so that they must keep their order."""
    return any(_disturbs(node, later) or _disturbs(later, node) for node in earlier)


def _disturbs(write: Node, other: Node) -> bool:
    return is_write(write) and any(shares_memory(first_argument(write), source) for source in other.all_input_nodes)
