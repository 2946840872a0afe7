"""The steps that turn quantised weights into a matrix product's factor.

They are done anew as the product reads its weights, since storing their result would undo what quantising saves.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from torch_autosched.graph.nodes import (
    is_grouped_product,
    is_item,
    is_pointwise,
    shares_memory,
    tensors_of,
)

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default)
_REARRANGING = (aten.cat.default, aten.clone.default)
_SELECTING_EXPERTS = (aten.index.Tensor, aten.index_select.default)
_HOLDING_CODES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


def unpacking_nodes(graph: Graph) -> set[Node]:
    """Without the views among them."""
    packed = {node for node in graph.nodes if node.op in ("placeholder", "get_attr") and _may_hold_codes(node)}
    if not packed:
        return set()
    steps: set[Node] = set()
    for node in graph.nodes:
        if _is_step(node) and any(source in packed or source in steps for source in node.all_input_nodes):
            steps.add(node)
    for node in reversed(graph.nodes):
        if not all(user in steps or _is_a_factor_of(user, node) for user in node.users):
            steps.discard(node)
    return {node for node in steps if not _is_view(node)}


def _may_hold_codes(node: Node) -> bool:
    return any(tensor.dtype in _HOLDING_CODES and tensor.dim() > 1 for tensor in tensors_of(node))


def _is_view(node: Node) -> bool:
    return is_item(node) or any(shares_memory(node, source) for source in node.all_input_nodes)


def _is_step(node: Node) -> bool:
    if node.op != "call_function":
        return False
    if node.target in _SELECTING_EXPERTS:
        return tensors_of(node.all_input_nodes[0])[0].dim() > 2
    return is_pointwise(node) or node.target in _REARRANGING or _is_view(node)


def _is_a_factor_of(product: Node, node: Node) -> bool:
    if is_grouped_product(product):
        return node is product.args[1]
    return product.target in _PRODUCTS and node in product.args[-2:] and tensors_of(node)[0].is_floating_point()
