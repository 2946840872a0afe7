"""The rewrites that a graph goes through before its tasks are extracted."""

from __future__ import annotations

from torch.fx import GraphModule

from torch_autosched.graph.editing import Editor
from torch_autosched.graph.extraction import Weights
from torch_autosched.graph.folding import Folding
from torch_autosched.graph.repetition import constant_nodes, frozen_nodes


def rewritten(module: GraphModule, weights: Weights) -> GraphModule:
    """A graph with the same inputs and results."""
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    if frozen := weights.frozen and frozen_nodes(graph, [inputs[n] for n in weights.frozen], constant_nodes(graph)):
        module = Editor(module, Folding(module, frozen)).edited()
    return module
