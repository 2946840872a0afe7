"""Rebuild a graph with generated kernels in the place of the operators that they compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.extraction import Extraction, Site
from torch_autosched.graph.nodes import first_argument, is_item
from torch_autosched.lowering.kernel import Kernel


def substitute(extraction: Extraction, kernels: Mapping[Site, Kernel]) -> Callable[..., Any]:
    """A function of the graph's inputs. Sites that have no kernel keep their operators."""
    graph, holder = Graph(), torch.nn.Module()
    replaced = {node: site for site in kernels for node in site.nodes}
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        """Views are copied only on demand, since kernels read through them."""
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in extraction.module.graph.nodes:
        if site := replaced.get(node):
            if node is site.nodes[-1]:
                name = f"kernel_{len(vars(holder))}"
                setattr(holder, name, kernels[site].launcher(site.task.signature))
                results = graph.call_method("__call__", (graph.get_attr(name), *map(copy_of, site.arguments)))
                for output, position in site.outputs.items():
                    copies[output] = graph.call_function(getitem, (results, position))
        elif node.op == "get_attr":
            name = f"constant_{len(copies)}"
            setattr(holder, name, torch.fx.graph_module._get_attr(extraction.module, str(node.target)))
            copies[node] = graph.get_attr(name)
        elif node not in extraction.views and not (is_item(node) and first_argument(node) in replaced):
            copy_of(node)
    return GraphModule(holder, graph).forward
