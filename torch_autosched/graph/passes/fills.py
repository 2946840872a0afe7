"""Fills, in the form that costs least: small ones as constants, and the others as steps that kernels can do.

`x.new_ones(3)` takes only a type and a device from `x`, so it need not wait for `x`, and is a constant. That matters
where sizes vary. A mask's positions are then no constants, and each fill on them would interrupt a run of kernels.

A task needs a tensor, from which it knows its device. So `torch.zeros(size)` becomes `constant.new_full(size, 0)`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.constants import MOST_CONSTANT_ELEMENTS, constant_nodes, may_escape
from torch_autosched.graph.nodes import IS_EXCLUDED, first_argument, is_pointwise, is_static, tensors_of, value_of
from torch_autosched.graph.passes.editor import Editor

aten = torch.ops.aten
_VALUES = {aten.new_ones.default: 1, aten.new_zeros.default: 0}
_FROM_NOTHING = {aten.ones.default: 1, aten.zeros.default: 0, aten.full.default: None}


def detach_fills(module: GraphModule) -> GraphModule:
    fills = [node for node in module.graph.nodes if node.target in _FROM_NOTHING and _is_plain(node)]
    unanchored = set(fills) - constant_nodes(module.graph) if fills else set()
    if not unanchored and not any(_waits_needlessly(node) or _is_number(node) for node in module.graph.nodes):
        return module
    return Editor(module, lambda editor, node: (_anchored if node in unanchored else _as_full)(editor, node)).edited()


def _is_plain(node: Node) -> bool:
    return not (node.meta.get(IS_EXCLUDED) or node.kwargs.get("pin_memory")) and value_of(node).layout == torch.strided


def _anchored(editor: Editor, node: Any) -> Node:
    size, value = map_arg((*node.args, _FROM_NOTHING[node.target])[:2], editor.copy)
    anchor = editor.call(aten.zeros.default, [], dtype=value_of(node).dtype, device=value_of(node).device)
    return editor.call(aten.new_full.default, anchor, size, value)


def _waits_needlessly(node: Node) -> bool:
    if node.target not in _VALUES or not _is_plain(node):
        return False
    is_fixed = node.all_input_nodes == [first_argument(node)]  # none of its sizes comes from a node
    is_constant = is_fixed and value_of(node).numel() <= MOST_CONSTANT_ELEMENTS and not may_escape(node)
    return is_constant and not is_static(value_of(first_argument(node)))


def _is_number(node: Node) -> bool:
    """`vmap` makes a tensor of a Python number, which is on the CPU wherever its readers are."""
    is_cast = node.target is aten._to_copy.default and isinstance(node.args[0], int | float)
    if not is_cast or not all(map(is_pointwise, node.users)):
        return False
    return len({tensor.device for user in node.users for tensor in tensors_of(user)}) == 1


def _as_full(editor: Editor, node: Any) -> Node | None:
    if _is_number(node):
        device = tensors_of(next(iter(node.users)))[0].device
        return editor.call(aten.full.default, [], node.args[0], dtype=value_of(node).dtype, device=device)
    if not _waits_needlessly(node):
        return None
    result = value_of(node)
    return editor.call(aten.full.default, node.args[1], _VALUES[node.target], dtype=result.dtype, device=result.device)
