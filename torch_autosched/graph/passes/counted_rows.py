"""The gradient of a table that is read at consecutive constant positions, as one of position embeddings is.

No two of its rows collide, so it needs no fill and no scatter. It is the incoming gradient, with zeros around it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_autosched.graph.constants import constant_nodes, constant_value
from torch_autosched.graph.nodes import IS_EXCLUDED, first_argument, is_static, value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.torch_internals import without_modes

aten = torch.ops.aten


def pad_counted_rows(module: GraphModule) -> GraphModule:
    gradients = module.graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default)
    constants = constant_nodes(module.graph) if gradients else ()
    at_constants = (node for node in gradients if node.args[1] in constants)
    starts = {node: start for node in at_constants if (start := _first_row(node)) is not None}
    if not starts:
        return module
    return Editor(module, lambda editor, node: _padded(editor, node, starts[node]) if node in starts else None).edited()


def _first_row(node: Any) -> int | None:
    """None unless its positions count up from there."""
    grad, positions, count, padding_row, by_frequency = node.args
    if node.meta.get(IS_EXCLUDED) or by_frequency or not isinstance(count, int) or not is_static(value_of(grad)):
        return None
    with suppress(RuntimeError, IndexError), without_modes():  # each call is to raise as it does in eager
        rows = constant_value(positions, {}, device="cpu").flatten().tolist()
        counted = range(rows[0], rows[0] + len(rows))
        if rows == list(counted) and counted.start >= 0 and counted.stop <= count and padding_row not in counted:
            return counted.start
    return None


def _padded(editor: Editor, node: Node, start: int) -> Node:
    grad, (count, width) = first_argument(node), value_of(node).shape
    length = value_of(grad).shape[:-1].numel()
    dense = editor.call(aten.clone.default, editor.copy(grad), memory_format=torch.contiguous_format)
    rows = editor.call(aten.view.default, dense, [length, width])
    return editor.call(aten.constant_pad_nd.default, rows, [0, 0, start, count - start - length], 0)
