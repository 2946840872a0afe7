"""Values that are the same at every call: constants, and what follows from frozen weights."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from torch_autosched.graph.nodes import is_item, is_mutation, is_static, shares_memory, tensors_of, value_of
from torch_autosched.graph.quantised import unpacking_nodes
from torch_autosched.graph.writes import has_other_mutations
from torch_autosched.own_operators import NAMESPACE
from torch_autosched.torch_internals import OpOverload

MOST_CONSTANT_ELEMENTS = 1 << 16  # a constant stays in memory for as long as the model does


def constant_nodes(graph: Graph) -> set[Node]:
    if has_other_mutations(graph):
        return set()
    constants: set[Node] = set()
    for node in graph.nodes:
        if _is_repeatable(node) and constants.issuperset(node.all_input_nodes) and not may_escape(node):
            constants.add(node)
    return constants


def constant_value(node: Node, known: dict[Node, Any], **placement: Any) -> Any:
    """`known` gains it, and those that it is made from. `placement` may give them all another `device`."""
    if node not in known:
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: constant_value(source, known, **placement))
        assert callable(node.target)
        known[node] = node.target(*args, **{name: placement.get(name, value) for name, value in kwargs.items()})
    return known[node]


def counting_nodes(graph: Graph) -> set[Node]:
    """Those that count from 0 up to a run-time size. A kernel can read the start of a longer count in their place."""
    if has_other_mutations(graph):
        return set()
    counts = graph.find_nodes(op="call_function", target=torch.ops.aten.arange.default)
    return {node for node in counts if value_of(node).dtype is torch.int64 and not is_static(value_of(node))}


def frozen_nodes(graph: Graph, weights: Collection[Node], constants: Collection[Node]) -> set[Node]:
    """The frozen `weights`, and what is computed from them and from constants without taking much more memory."""
    frozen = {weight for weight in weights if all(map(is_static, tensors_of(weight)))}
    if not frozen or has_other_mutations(graph):
        return set()
    unpacking = unpacking_nodes(graph)
    for node in (node for node in graph.nodes if node not in unpacking):
        sources = node.all_input_nodes
        if frozen.isdisjoint(sources) or not all(source in frozen or source in constants for source in sources):
            continue
        room = max(MOST_CONSTANT_ELEMENTS, sum(tensor.numel() for source in sources for tensor in tensors_of(source)))
        is_free = is_item(node) or (_is_builtin(node) and shares_memory(node, sources[0]))
        if (is_free or _is_repeatable(node, room)) and not may_escape(node) and all(map(is_static, tensors_of(node))):
            frozen.add(node)
    return frozen


def is_deterministic(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return _is_builtin(node) and not is_random and not is_mutation(node)


def _is_builtin(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def _is_repeatable(node: Node, room: int = MOST_CONSTANT_ELEMENTS) -> bool:
    tensors = tensors_of(node)
    if not tensors or not all(is_static(tensor) and tensor.numel() <= room for tensor in tensors):
        return False
    return is_deterministic(node)


def may_escape(node: Node) -> bool:
    """Whether its memory may reach the caller, or any other code that is free to write to it."""
    return not all(_only_reads(user) and not (shares_memory(user, node) and may_escape(user)) for user in node.users)


def _only_reads(node: Node) -> bool:
    return is_item(node) or _is_builtin(node) or getattr(node.target, "namespace", None) == NAMESPACE
