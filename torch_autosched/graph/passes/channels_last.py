"""Convolve images with their channels innermost, and keep them so between layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.passes.stretches import is_image_convolution, stretches_of, sums_over_channels
from torch_autosched.graph.sizes import expression, hint
from torch_autosched.graph.writes import has_other_mutations
from torch_autosched.search.targets.registry import tuner_for

aten = torch.ops.aten


def use_channels_last(module: GraphModule, setting: Setting) -> GraphModule:
    # What a training graph saves for its backward would have to be converted back. See `train_channels_last`.
    if not setting.is_inference or not any(map(is_image_convolution, module.graph.nodes)):
        return module
    frozen, always = setting.frozen_nodes(module.graph), tuner_for(setting.target).always_converts_filters
    stretches = stretches_of(module.graph)

    def edit(editor: Editor, node: Node) -> Node | None:
        # Depthwise filters read along the rows just as well, so a stretch of nothing else is not worth converting.
        if node in stretches and sums_over_channels(stretches[node]) != (stretches[node] in setting.other_layouts):
            return _channels_last(False, lambda weight: always or weight in frozen, editor, node)
        return None

    return Editor(module, edit).edited()


def train_channels_last(joint: GraphModule) -> GraphModule:
    """The same for a forward and a backward pass that are still one graph, so that what is saved keeps the layout."""
    if has_other_mutations(joint.graph) or not any(map(is_image_convolution, joint.graph.nodes)):
        return joint
    edited = Editor(
        joint, partial(_channels_last, True, lambda weight: value_of(weight).is_cuda), keeps_notes=True
    ).edited()
    edited.meta = joint.meta
    return edited


def _channels_last(
    is_training: bool, is_always_converted: Callable[[Any], bool], editor: Editor, node: Node
) -> Node | None:
    """Both factors are then contiguous along the sum. The result keeps the layout for the next layer."""
    if not is_image_convolution(node, may_be_transposed=is_training):  # as the gradient of an input is
        return None

    def converted(tensor: Any) -> Node:
        if 1 in map(expression, (value_of(tensor).stride(1), value_of(tensor).shape[1])):
            return tensor
        return editor.call(aten.clone.default, tensor, memory_format=torch.channels_last)

    x, weight, *rest = map_arg(node.args, editor.copy)
    # On the CPU, filters that outnumber their uses would take longer to convert at each call than that saves.
    images, filters, height, width = map(hint, value_of(node).shape)
    is_worth_it = is_always_converted(node.args[1]) or images * height * width >= filters
    return editor.call(node.target, converted(x), converted(weight) if is_worth_it else weight, *rest)
