"""The operators that a kernel replaced, as a function of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.nodes import tensors_of
from torch_autosched.graph.partition.extraction import Site


def as_function(site: Site, results: Sequence[Node]) -> tuple[Callable[..., Any], list[Node]]:
    """It returns the `results`. With it come the nodes that it takes: the site's arguments, and any sizes."""
    graph, copies, operands = Graph(), dict[Node, Node](), list[Node]()
    inputs = graph.placeholder("operands")

    def copy(node: Node) -> Node:
        if node not in copies and (node in site.arguments or not tensors_of(node)):
            copies[node] = graph.call_method("__getitem__", (inputs, len(operands)))
            operands.append(node)
        elif node not in copies:  # one of its operators, or a view on the way to one
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in site.nodes:
        copy(node)
    graph.output(list(map(copy, results)))
    forward = GraphModule(torch.nn.Module(), graph).forward
    return lambda *values: forward(values), operands
