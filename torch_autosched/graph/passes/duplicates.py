"""Work that a graph would repeat within one call."""

from __future__ import annotations

from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.constants import is_deterministic, may_escape
from torch_autosched.graph.nodes import is_item, is_quantised_product, shares_memory
from torch_autosched.graph.passes.editor import Editor, is_plain_view
from torch_autosched.graph.quantised import unpacking_nodes


def merge_duplicates(module: GraphModule) -> GraphModule:
    """Compute once what several layers compute alike, such as an attention mask. Views cost nothing, and stay.

    Steps on a view, or with one, usually fuse with their readers, and would have to be stored if they were merged.
    They are merged only for the sake of quantised layers that prepare the same input, which is stored anyway.
    """
    quantises = any(map(is_quantised_product, module.graph.nodes))
    first: dict[str, Node] = {}
    equal: dict[Node, Node] = {}  # for each node, the first with the same values
    twins: dict[Node, Node] = {}
    unpacking = unpacking_nodes(module.graph)  # each product does its own
    for node in module.graph.nodes:
        is_view = any(shares_memory(node, source) for source in node.all_input_nodes)
        is_comparable = (
            quantises and is_plain_view(node) if is_view else is_deterministic(node) and not may_escape(node)
        )
        if is_comparable and node not in unpacking:
            arguments = map_arg((node.args, node.kwargs), lambda source: equal.get(source, source))
            equal[node] = first.setdefault(repr((node.target, arguments)), node)
            has_views = any(shares_memory(user, node) for user in node.users)
            if any(map(is_item, node.users)) or (has_views and not quantises):
                equal[node] = node
            elif equal[node] is not node and not is_view:
                twins[node] = equal[node]
    if not twins:
        return module
    return Editor(module, lambda editor, node: editor.copy(twins[node]) if node in twins else None).edited()
