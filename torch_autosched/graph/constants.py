"""Work that a graph need not repeat: within one call, or from call to call."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_autosched.graph.nodes import is_item, is_mutation, is_static, shares_memory, tensors_of

_MOST_ELEMENTS = 1 << 16  # a constant stays in memory for as long as the model does


def constant_nodes(graph: Graph) -> set[Node]:
    if any(map(is_mutation, graph.nodes)):
        return set()
    constants: set[Node] = set()
    for node in graph.nodes:
        if _is_repeatable(node) and constants.issuperset(node.all_input_nodes) and not _may_escape(node):
            constants.add(node)
    return constants


def frozen_nodes(graph: Graph, weights: Collection[Node], constants: Collection[Node]) -> set[Node]:
    """The frozen `weights`, and what is computed from them and from constants without taking much more memory."""
    frozen = set() if any(map(is_mutation, graph.nodes)) else {w for w in weights if all(map(is_static, tensors_of(w)))}
    for node in graph.nodes if frozen else ():
        sources = node.all_input_nodes
        if frozen.isdisjoint(sources) or not all(source in frozen or source in constants for source in sources):
            continue
        room = max(_MOST_ELEMENTS, sum(tensor.numel() for source in sources for tensor in tensors_of(source)))
        is_free = is_item(node) or (_is_builtin(node) and shares_memory(node, sources[0]))
        if (is_free or _is_repeatable(node, room)) and not _may_escape(node) and all(map(is_static, tensors_of(node))):
            frozen.add(node)
    return frozen


def merge_duplicates(module: GraphModule) -> GraphModule:
    """Compute once what several layers compute alike, such as an attention mask. Views cost nothing, and stay."""
    first: dict[str, Node] = {}
    twins: dict[Node, Node] = {}
    for node in module.graph.nodes:
        is_view = any(shares_memory(node, source) for source in node.all_input_nodes)
        if _is_deterministic(node) and not is_view and not _may_escape(node):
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


def _is_deterministic(node: Node) -> bool:
    return _is_builtin(node) and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]


def _is_builtin(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"


def _is_repeatable(node: Node, room: int = _MOST_ELEMENTS) -> bool:
    tensors = tensors_of(node)
    if not tensors or not all(is_static(tensor) and tensor.numel() <= room for tensor in tensors):
        return False
    return _is_deterministic(node)


def _may_escape(node: Node) -> bool:
    """Whether its memory may reach the caller, or any other code that is free to write to it."""
    return not all(
        (is_item(user) or _is_builtin(user)) and not (shares_memory(user, node) and _may_escape(user))
        for user in node.users
    )
