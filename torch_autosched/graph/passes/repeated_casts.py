"""A cast to a wider type is done again for each of its readers, which costs less than storing it."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.nodes import first_argument, is_pointwise, is_widening_cast, value_of
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.ops.definition import DEFINITIONS

aten = torch.ops.aten
_PICKING = (aten.gather.default, aten.index_select.default, aten.index.Tensor, aten.embedding.default)
_NORMALISING = (aten._softmax.default, aten._log_softmax.default)


def repeat_casts(module: GraphModule, setting: Setting) -> GraphModule:
    frozen = setting.frozen_nodes(module.graph)
    repeated = {node for node in module.graph.nodes if _is_worth_repeating(node) and node not in frozen}
    if not repeated:
        return module
    graph, copies = Graph(), dict[Node, Node]()

    def operand(node: Node) -> Node:
        return graph.node_copy(node, operand) if node in repeated else copies[node]

    for node in (node for node in module.graph.nodes if node not in repeated):
        if node.target in _PICKING and (cast := first_argument(node)) in repeated:
            # Only the elements that are picked are cast.
            operands = {n: operand(first_argument(n) if n is cast else n) for n in node.all_input_nodes}
            narrow = graph.node_copy(node, operands.__getitem__)
            narrow.meta["val"] = value_of(node).to(value_of(first_argument(cast)).dtype)
            copies[node] = graph.call_function(aten._to_copy.default, (narrow,), {"dtype": value_of(node).dtype})
            copies[node].meta["val"] = value_of(node)
        else:
            operands = {source: operand(source) for source in node.all_input_nodes}
            copies[node] = graph.node_copy(node, operands.__getitem__)
    return GraphModule(module, graph)


def _is_worth_repeating(node: Node) -> bool:
    if not is_widening_cast(node) or not all(map(_can_cast_its_operand, node.users)):
        return False
    return len(node.users) > 1 or any(user.target in _PICKING for user in node.users)


def _can_cast_its_operand(reader: Any) -> bool:
    """In its own kernel. For any other reader the cast is stored after all, and one stored copy is enough."""
    is_reduction = torch.Tag.reduction in getattr(reader.target, "tags", ()) or reader.target in _NORMALISING
    return reader.target in DEFINITIONS and (is_reduction or is_pointwise(reader) or reader.target in _PICKING)
