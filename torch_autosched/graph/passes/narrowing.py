"""A model that keeps one token of each sequence, as a classifier does, need not finish the others."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.nodes import is_item, is_static, tensors_of, value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.ops.definition import DEFINITIONS

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_SAME_ROWS = (aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.clone.default)


def narrow_rows(module: GraphModule, setting: Setting) -> GraphModule:
    applies = setting.is_inference and any(map(needless_rows, module.graph.nodes))
    return Editor(module, pick_first).edited() if applies else module


def needless_rows(pick: Any) -> list[Node]:
    """If `pick` selects one row of each matrix, the nodes of which only that matters, unless none is a product."""
    if pick.target is not aten.select.int or not isinstance(pick.args[2], int) or _rows(source := pick.args[0]) is None:
        return []
    rank = value_of(source).dim()
    if rank < 2 or pick.args[1] % rank != rank - 2 or value_of(source).shape[-2] == 1:
        return []
    wanted, waiting = {pick: [source]}, {source}
    while waiting:
        waiting.remove(node := max(waiting))  # the last in the graph, so all its readers have been seen
        if all(node in wanted.get(reader, ()) for reader in _readers(node)) and (operands := _row_operands(node)):
            wanted[node] = operands
            waiting.update(operands)
    return sorted(wanted)[:-1] if any(node.target in _PRODUCTS for node in wanted) else []


def pick_first(editor: Editor, pick: Any) -> Node | None:
    """A rule for an `Editor`. The rows are picked before the work on them, which is then done on matrices."""
    if not (nodes := needless_rows(pick)):
        return None
    narrow: dict[Node, Node] = {}

    def picked(node: Node) -> Node:
        if node not in narrow:
            shape = [-1, value_of(pick.args[0]).shape[-2], value_of(node).shape[-1]]
            narrow[node] = editor.call(aten.select.int, _reshaped(editor, editor.copy(node), shape), 1, pick.args[2])
        return narrow[node]

    def vector(node: Node) -> Node:
        return _reshaped(editor, editor.copy(node), [-1]) if value_of(node).dim() > 1 else editor.copy(node)

    def narrowed(node: Any) -> Node:
        operands, other = _row_operands(node), editor.copy if node.target in _PRODUCTS else vector
        if node.target in _SAME_ROWS:
            return picked(operands[0])
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: picked(n) if n in operands else other(n))
        if node.target is aten.mean.dim:
            args = (args[0], [-1], True)
        return editor.call(node.target, *args, **kwargs)

    for node in nodes:
        narrow[node] = narrowed(node)
    return _reshaped(editor, narrow[pick.args[0]], list(value_of(pick).shape))


def _reshaped(editor: Editor, node: Node, shape: list[int]) -> Node:
    if not value_of(node).is_contiguous():
        node = editor.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    return editor.call(aten.view.default, node, shape)


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if user.users or not is_item(user)]


def _rows(node: Node) -> int | None:
    tensors = tensors_of(node)
    return prod(tensors[0].shape[:-1]) if tensors and is_static(tensors[0]) and tensors[0].numel() else None


def _row_operands(node: Any) -> list[Node]:
    """The arguments of which each row gives one row of the result. There are none if the operator mixes rows."""
    sources = node.all_input_nodes
    if not sources or None in map(_rows, (node, *sources)):
        return []
    first = sources[0]
    if node.target in _PRODUCTS:
        *bias, x, weight = node.args
        return [x] if x is not weight and all(_rows(b) == 1 for b in bias) else []
    if is_item(node):
        is_alone = node.args[1] == 0 and _readers(first) == [node]
        return [first] if is_alone and first.target is aten.native_layer_norm.default and _row_operands(first) else []
    if node.target is aten.native_layer_norm.default:
        return [first] if len(node.args[1]) == 1 else []
    if node.target is aten.mean.dim:
        return [first] if node.args[1:] in (([-1], True), ([value_of(first).dim() - 1], True)) else []
    if node.target in _SAME_ROWS:
        return [first] if _rows(first) == _rows(node) else []
    if node.target in DEFINITIONS and (torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default):
        varying = [source for source in sources if _rows(source) != 1]
        return varying if all(_rows(source) == _rows(node) for source in varying) else []
    return []
