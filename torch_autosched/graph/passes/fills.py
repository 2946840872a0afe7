"""`x.new_ones(3)` takes only a type and a device from `x`, so it need not wait for `x`, and is a constant.

That matters where sizes vary. A mask's positions are then no constants, and each fill on them would interrupt a run of
kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_autosched.graph.nodes import IS_EXCLUDED, first_argument, is_static, value_of
from torch_autosched.graph.passes.editor import Editor

aten = torch.ops.aten
_VALUES = {aten.new_ones.default: 1, aten.new_zeros.default: 0}


def detach_fills(module: GraphModule) -> GraphModule:
    return Editor(module, _as_full).edited() if any(map(_waits_needlessly, module.graph.nodes)) else module


def _waits_needlessly(node: Node) -> bool:
    if node.target not in _VALUES or node.meta.get(IS_EXCLUDED) or node.kwargs.get("pin_memory"):
        return False
    template, result = value_of(first_argument(node)), value_of(node)
    is_fixed = node.all_input_nodes == [first_argument(node)]  # none of its sizes comes from a node
    return is_fixed and result.layout == torch.strided and not is_static(template)


def _as_full(editor: Editor, node: Any) -> Node | None:
    if not _waits_needlessly(node):
        return None
    result = value_of(node)
    return editor.call(aten.full.default, node.args[1], _VALUES[node.target], dtype=result.dtype, device=result.device)
