"""Convolve images with their channels innermost, and keep them so between layers."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.sizes import expression, hint
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.targets.registry import tuner_for

aten = torch.ops.aten


def use_channels_last(module: GraphModule, setting: Setting) -> GraphModule:
    # What a training graph saves for its backward would have to be converted back.
    if not setting.is_inference or not any(map(_is_image_convolution, module.graph.nodes)):
        return module
    return Editor(module, partial(_channels_last, setting.target, setting.frozen_nodes(module.graph))).edited()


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
