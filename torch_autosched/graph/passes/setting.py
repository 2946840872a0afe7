"""What a graph pass may rely on, besides the graph."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Graph, Node

from torch_autosched.graph.constants import constant_nodes, frozen_nodes
from torch_autosched.graph.partition.extraction import Weights
from torch_autosched.graph.passes.stretches import Stretch
from torch_autosched.lowering.ir.target import Target


@dataclass(frozen=True)
class Setting:
    target: Target
    weights: Weights
    is_inference: bool
    excluded: frozenset[str] = frozenset()  # the labels of what stays with PyTorch
    other_layouts: frozenset[Stretch] = frozenset()  # those that get the layout which the rule would not give them

    def frozen_nodes(self, graph: Graph) -> set[Node]:
        """Those that follow from frozen weights alone."""
        if not self.weights.frozen:
            return set()
        inputs = graph.find_nodes(op="placeholder")
        return frozen_nodes(graph, [inputs[n] for n in self.weights.frozen], constant_nodes(graph))
