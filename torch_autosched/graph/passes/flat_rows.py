"""With run-time sizes, do the work on a linear layer's rows before they are cut into batches and tokens again.

No affine index leads from `[batch, tokens, n]` to `[batch * tokens, n]` unless `tokens` is a constant. So an
activation or a residual on the one could not be the epilogue of a product that writes the other.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.nodes import IS_EXCLUDED, first_argument, is_item, is_mutation, tensors_of, value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.sizes import expression
from torch_autosched.ops.definition import DEFINITIONS

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_ROW_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)


def flatten_rows(module: GraphModule, setting: Setting) -> GraphModule:
    cuts: dict[Node, Node] = {}  # for each node that is to be flat, the view that gives its leading sizes
    for node in module.graph.nodes if setting.is_inference else ():
        if _cuts_a_product(node):
            cuts[node] = node
        elif is_item(node) and first_argument(node) in cuts:
            cuts[node] = cuts[first_argument(node)]
        elif (cut := next((cuts[n] for n in node.all_input_nodes if n in cuts), None)) and _keeps_rows(node, cut):
            cuts[node] = cut
    if all(node is cut for node, cut in cuts.items()):
        return module
    flat: dict[Node, Node] = {}

    def rule(editor: Editor, node: Any) -> Node | None:
        if (cut := cuts.get(node)) is None:
            return None
        if node is cut:
            flat[node] = editor.copy(first_argument(node))
            return None

        def operand(source: Node) -> Node:
            if source in flat or not isinstance(value := value_of(source), torch.Tensor) or value.dim() < 2:
                return flat.get(source) or editor.copy(source)
            return editor.call(aten.view.default, editor.copy(source), [-1, _shape(value)[-1]])

        args, kwargs = map_arg((node.args, node.kwargs), operand)
        if node.target in (*_ROW_REDUCTIONS, *_SOFTMAXES):
            args = (args[0], [-1] if node.target in _ROW_REDUCTIONS else -1, *args[2:])
        flat[node] = editor.call(node.target, *args, **kwargs)
        if not isinstance(value_of(node), torch.Tensor):  # its items are cut, each for itself
            return flat[node]
        leading = map_arg(cut.args[1][:-1], editor.copy)  # type: ignore[index]
        return editor.call(aten._unsafe_view.default, flat[node], [*leading, _shape(value_of(node))[-1]])  # type: ignore[misc]

    return Editor(module, rule).edited()


def _cuts_a_product(node: Node) -> bool:
    if node.target not in _RESHAPES or first_argument(node).target not in _PRODUCTS:
        return False
    *leading, width = _shape(value_of(node)) or [None]
    longer = [size for size in leading if size != 1]
    has_run_time_sizes = len(longer) > 1 and not all(isinstance(size, int) for size in longer)
    product = value_of(first_argument(node))
    return has_run_time_sizes and width == _shape(product)[-1] and _is_rows(value_of(node), leading)


def _keeps_rows(node: Any, cut: Node) -> bool:
    """Whether each row of its results follows from the same row of its arguments, and from vectors."""
    if node.target not in DEFINITIONS or node.meta.get(IS_EXCLUDED) or is_mutation(node):
        return False
    leading = _shape(value_of(cut))[:-1]
    last = (-1, len(leading))
    if node.target in _ROW_REDUCTIONS:
        is_rowwise = node.args[1:] in [([dim], True) for dim in last]
    elif node.target in _SOFTMAXES:
        is_rowwise = node.args[1] in last
    elif node.target is aten.native_layer_norm.default:
        is_rowwise = len(node.args[1]) == 1
    else:
        is_rowwise = torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source) if tensor.dim() > 1]
    return (
        is_rowwise
        and all(_is_rows(tensor, leading) for tensor in tensors_of(node))
        and all(_is_rows(tensor, leading) or _is_rows(tensor, [1] * (tensor.dim() - 1)) for tensor in operands)
    )


def _is_rows(tensor: torch.Tensor, leading: list[Any]) -> bool:
    """Whether it is contiguous, with these sizes and then a constant one."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.dim():
        return False
    shape, strides = _shape(tensor), list(map(expression, tensor.stride()))
    is_contiguous = all(size == 1 or strides[dim] == prod(shape[dim + 1 :]) for dim, size in enumerate(shape))
    return shape[:-1] == leading and isinstance(shape[-1], int) and shape[-1] > 0 and is_contiguous


def _shape(tensor: torch.Tensor) -> list[Any]:
    return list(map(expression, tensor.shape))
