"""Work that a graph would repeat within one call."""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node, map_arg

from torch_autosched.graph.constants import is_deterministic, may_escape
from torch_autosched.graph.nodes import is_item, shares_memory


def merge_duplicates(module: GraphModule) -> GraphModule:
    """Compute once what several layers compute alike, such as an attention mask. Views cost nothing, and stay."""
    first: dict[str, Node] = {}
    twins: dict[Node, Node] = {}
    for node in module.graph.nodes:
        is_view = any(shares_memory(node, source) for source in node.all_input_nodes)
        if is_deterministic(node) and not is_view and not may_escape(node):
            arguments = map_arg((node.args, node.kwargs), lambda source: twins.get(source, source))
            twin = first.setdefault(repr((node.target, arguments)), node)
            if twin is not node and not any(map(is_item, node.users)) and not _has_views(node):
                twins[node] = twin
    if not twins:
        return module
    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        copies[node] = copies[twins[node]] if node in twins else graph.node_copy(node, copies.__getitem__)
    return GraphModule(module, graph)


def _has_views(node: Node) -> bool:
    """Their recorded values would point into the memory of a node that is gone."""
    return any(shares_memory(user, node) for user in node.users)
