"""Work that a graph would repeat within one call."""

from __future__ import annotations

from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.constants import is_deterministic, may_escape
from torch_autosched.graph.nodes import is_item, shares_memory
from torch_autosched.graph.passes.editor import Editor, is_plain_view
from torch_autosched.graph.quantised import unpacking_nodes


def merge_duplicates(module: GraphModule) -> GraphModule:
    """Compute once what several layers compute alike, such as a mask, or their quantised input. Views stay."""
    first: dict[str, Node] = {}
    equal: dict[Node, Node] = {}  # for each node, the first with the same values
    twins: dict[Node, Node] = {}
    unpacking = unpacking_nodes(module.graph)  # each product does its own
    for node in module.graph.nodes:
        is_view = any(shares_memory(node, source) for source in node.all_input_nodes)
        is_comparable = is_plain_view(node) if is_view else is_deterministic(node) and not may_escape(node)
        if is_comparable and node not in unpacking:
            arguments = map_arg((node.args, node.kwargs), lambda source: equal.get(source, source))
            equal[node] = first.setdefault(repr((node.target, arguments)), node)
            if equal[node] is not node and not is_view and not any(map(is_item, node.users)):
                twins[node] = equal[node]
    if not twins:
        return module
    return Editor(module, lambda editor, node: editor.copy(twins[node]) if node in twins else None).edited()
