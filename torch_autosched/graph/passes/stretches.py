"""Stretches: sets of convolutions that pass images to each other, and so are best served by one layout."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_autosched.graph.nodes import first_argument, tensors_of, value_of
from torch_autosched.graph.sizes import expression

aten = torch.ops.aten

Stretch = frozenset[tuple[Any, ...]]  # the shapes of its convolutions' operands, so repeated layers are equal


def is_image_convolution(node: Node, may_be_transposed: bool = False) -> bool:
    return (
        node.target is aten.convolution.default
        and value_of(node).dim() == 4
        and (may_be_transposed or not node.args[6])
    )


def stretches_of(graph: Graph) -> dict[Node, Stretch]:
    """That of each convolution of images."""
    leaders: dict[Node, Node] = {}  # from each image that comes of a convolution, toward the first of its stretch

    def first_of(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]  # which halves the way for the next search
            node = leaders[node]
        return node

    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if source in leaders]
        if is_image_convolution(node) or (sources and any(tensor.dim() == 4 for tensor in tensors_of(node))):
            leaders[node] = node
            for source in sources:
                leaders[first_of(node)] = first_of(source)
    members = defaultdict(list)
    for node in filter(is_image_convolution, graph.nodes):
        members[first_of(node)].append(node)
    stretches = {first: frozenset(map(_shapes, nodes)) for first, nodes in members.items()}
    return {node: stretches[first] for first, nodes in members.items() for node in nodes}


def sums_over_channels(stretch: Stretch) -> bool:
    return any(filters[1] != 1 for _, filters in stretch)


def _shapes(convolution: Any) -> tuple[Any, ...]:
    operands = first_argument(convolution), convolution.args[1]
    return tuple(tuple(map(expression, value_of(operand).shape)) for operand in operands)
