"""Ways to look into a tuned graph while it runs: to compare each kernel with its operators, or to time its runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.nodes import tensors_of
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.runtime.launcher import Launcher


class Pair(NamedTuple):
    """A kernel, and the operators that it replaced. Both return the same results, and write the same operands."""

    site: Site
    launcher: Launcher
    operators: Callable[..., Sequence[torch.Tensor]]
    written: list[int]  # positions among the operands


# It is called before each kernel, with the kernel's tensors, the operators' operands and the run-time sizes.
Watch = Callable[[Pair, Sequence[torch.Tensor], Sequence[Any], tuple[int, ...]], None]


@dataclass(frozen=True)
class Probes:
    """For looking into a call. With a `watch`, each kernel is a run of its own."""

    watch: Watch | None = None
    around_runs: Callable[[Launcher], Callable[..., Any]] = lambda launcher: launcher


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
