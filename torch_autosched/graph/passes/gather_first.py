"""Pick the few log-probabilities that a loss needs without storing the others."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.sizes import expression, hint

aten = torch.ops.aten


def gather_before_log_softmax(module: GraphModule, setting: Setting) -> GraphModule:
    return Editor(module, _gather_first).edited() if any(map(_picks_log_probabilities, module.graph.nodes)) else module


def _picks_log_probabilities(node: Any) -> bool:
    if node.target is not aten.gather.default or (source := node.args[0]).target is not aten._log_softmax.default:
        return False
    rank, (picked, whole) = value_of(node).dim(), (value_of(n).shape for n in (node, source))
    if not rank or len(source.users) > 1 or (dim := node.args[1] % rank) != source.args[1] % rank:
        return False
    if not hint(whole[dim]):  # an empty row has no maximum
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
