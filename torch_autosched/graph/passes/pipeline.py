"""The rewrites that a graph goes through before its tasks are extracted."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_autosched.faults import Faults
from torch_autosched.graph.constants import constant_nodes, frozen_nodes, merge_duplicates
from torch_autosched.graph.nodes import is_mutation, value_of
from torch_autosched.graph.partition.extraction import Weights
from torch_autosched.graph.partition.group import objection_to
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.folding import Folding
from torch_autosched.graph.passes.narrowing import needless_rows, pick_first
from torch_autosched.graph.sizes import expression, hint
from torch_autosched.lowering.ir.target import Target
from torch_autosched.ops.definition import DEFINITIONS
from torch_autosched.search.targets.registry import tuner_for

aten = torch.ops.aten


@dataclass(frozen=True)
class Setting:
    """What a pass may rely on, besides the graph."""

    target: Target
    weights: Weights
    is_inference: bool


def rewritten(
    module: GraphModule, setting: Setting, faults: Faults, skipped: Collection[str] = ()
) -> tuple[GraphModule, list[str]]:
    """A graph with the same inputs and results, and the names of the passes that changed it."""
    # A pass could replace a call that must raise with others that do not.
    if any(is_mutation(node) or (node.target in DEFINITIONS and objection_to(node)) for node in module.graph.nodes):
        return module, []
    applied = []
    for name, rewrite in PASSES.items():
        with faults.contained(f"the graph pass {name}", "the graph is used without it"):
            if name not in skipped and (result := rewrite(module, setting)) is not module:
                module = result
                applied.append(name)
    return module, applied


def _narrow_rows(module: GraphModule, setting: Setting) -> GraphModule:
    applies = setting.is_inference and any(map(needless_rows, module.graph.nodes))
    return Editor(module, pick_first).edited() if applies else module


def _fold_weights(module: GraphModule, setting: Setting) -> GraphModule:
    frozen = _frozen(module.graph, setting.weights)
    return Editor(module, Folding(module, frozen)).edited() if frozen else module


def _use_channels_last(module: GraphModule, setting: Setting) -> GraphModule:
    # What a training graph saves for its backward would have to be converted back.
    if not setting.is_inference or not any(map(_is_image_convolution, module.graph.nodes)):
        return module
    return Editor(module, partial(_channels_last, setting.target, _frozen(module.graph, setting.weights))).edited()


def _gather_before_log_softmax(module: GraphModule, setting: Setting) -> GraphModule:
    return Editor(module, _gather_first).edited() if any(map(_picks_log_probabilities, module.graph.nodes)) else module


# In order. Each leaves its argument as it was, and returns that very module if it has nothing to do.
PASSES: dict[str, Callable[[GraphModule, Setting], GraphModule]] = {
    "merge_duplicates": lambda module, _: merge_duplicates(module),
    "narrow_rows": _narrow_rows,
    "fold_weights": _fold_weights,
    "channels_last": _use_channels_last,
    "gather_first": _gather_before_log_softmax,
}


def _frozen(graph: Graph, weights: Weights) -> set[Node]:
    inputs = graph.find_nodes(op="placeholder")
    return frozen_nodes(graph, [inputs[n] for n in weights.frozen], constant_nodes(graph)) if weights.frozen else set()


def _is_image_convolution(node: Node) -> bool:
    return node.target is aten.convolution.default and value_of(node).dim() == 4 and not node.args[6]


def _channels_last(target: Target, frozen: Collection[Node], editor: Editor, node: Node) -> Node | None:
    """Both factors are then contiguous along the sum. The result keeps the layout for the next layer."""
    if not _is_image_convolution(node):
        return None

    def converted(tensor: Any) -> Node:
        if 1 in map(expression, (value_of(tensor).stride(1), value_of(tensor).shape[1])):
            return tensor
        return editor.call(aten.clone.default, tensor, memory_format=torch.channels_last)

    x, weight, *rest = map_arg(node.args, editor.copy)
    # On the CPU, filters that outnumber their uses would take longer to convert at each call than that saves.
    images, filters, height, width = map(hint, value_of(node).shape)
    is_worth_it = (
        tuner_for(target).always_converts_filters or node.args[1] in frozen or images * height * width >= filters
    )
    return editor.call(node.target, converted(x), converted(weight) if is_worth_it else weight, *rest)


def _picks_log_probabilities(node: Any) -> bool:
    if node.target is not aten.gather.default or (source := node.args[0]).target is not aten._log_softmax.default:
        return False
    rank, (picked, whole) = value_of(node).dim(), (value_of(n).shape for n in (node, source))
    if not rank or len(source.users) > 1 or (dim := node.args[1] % rank) != source.args[1] % rank:
        return False
    return all(expression(a) == expression(b) for n, (a, b) in enumerate(zip(picked, whole)) if n != dim)


def _gather_first(editor: Editor, node: Any) -> Node | None:
    """Cross entropy needs one log-probability of each row, so the others are never stored."""
    if not _picks_log_probabilities(node):
        return None
    call, x, dim, dtype = editor.call, editor.copy(node.args[0].args[0]), node.args[1], value_of(node).dtype

    def widened(tensor: Node) -> Node:
        return (
            call(aten._to_copy.default, tensor, dtype=torch.float32) if value_of(tensor).element_size() < 4 else tensor
        )

    picked, wide = widened(call(aten.gather.default, x, dim, editor.copy(node.args[2]))), widened(x)
    peak = call(aten.amax.default, wide, [dim], True)
    total = call(aten.sum.dim_IntList, call(aten.exp.default, call(aten.sub.Tensor, wide, peak)), [dim], True)
    result = call(aten.sub.Tensor, call(aten.sub.Tensor, picked, peak), call(aten.log.default, total))
    return result if value_of(result).dtype is dtype else call(aten._to_copy.default, result, dtype=dtype)
