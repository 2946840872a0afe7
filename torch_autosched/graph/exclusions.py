"""The option `exclude`: operators, submodules and tasks that stay with PyTorch.

Everything is matched by *labels*, which are text, so that an exported file can hold them. A node has those of its
operator, of the call that Dynamo saw, and of the submodules around it. A submodule has its class's name, and its path
from the module whose `forward` was traced, both alone and as "Root:path".
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.nodes import CARRIED, IS_EXCLUDED, operator_name
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.torch_internals import OpOverload, OpOverloadPacket, modules_around, unwrapped_operator

_LABELS = "autosched_labels"


def labels_to_exclude(given: Any, model: Any) -> dict[str, frozenset[str]]:
    """For each item, by its name, the labels that stand for it. `model` is None where none is in sight."""
    items = given if isinstance(given, list | tuple | set | frozenset) else [] if given is None else [given]
    submodules = dict(model.named_modules(remove_duplicate=False)) if isinstance(model, nn.Module) else {}
    found: dict[str, frozenset[str]] = {}
    for item in map(unwrapped_operator, items):
        if isinstance(item, nn.Module):
            paths = [path for path, submodule in submodules.items() if submodule is item]
            if not paths:
                raise AutoschedError(
                    f"option exclude: this {type(item).__name__} is no submodule of a model that optimize was given; "
                    "give its path or its class"
                )
            found |= {path: _from_each_ancestor(path, submodules) for path in paths}
        elif isinstance(item, str) and item in submodules:
            found[item] = _from_each_ancestor(item, submodules)
        else:
            name = str(item) if isinstance(item, str | OpOverload | OpOverloadPacket) else item.__name__
            found[name] = frozenset([name])
    return found


def _from_each_ancestor(path: str, submodules: Mapping[str, nn.Module]) -> frozenset[str]:
    """After a graph break, Dynamo traces an inner module's `forward` on its own, once for all of that class."""
    parts = path.split(".") if path else []
    splits = ((".".join(parts[:depth]), ".".join(parts[depth:])) for depth in range(len(parts) + 1))
    return frozenset(f"{type(submodules[ancestor]).__name__}:{rest}" for ancestor, rest in splits)


def label_calls(module: GraphModule, local_variables: Mapping[str, Any]) -> None:
    """Label the nodes of Dynamo's graph, which was traced in a frame with these variables."""
    by_module, everywhere = defaultdict[int, set[str]](set), set[str]()
    for name, root in local_variables.items():
        if isinstance(root, nn.Module):
            for path, submodule in root.named_modules(remove_duplicate=False):
                by_module[id(submodule)] |= {path, f"{type(root).__name__}:{path}"}
            if name in ("self", "module"):  # its own forward, or the wrapper's call of that
                everywhere |= {type(root).__name__, f"{type(root).__name__}:"}
    for node in module.graph.nodes:
        if node.op in ("call_function", "call_method"):
            labels = {getattr(node.target, "__name__", str(node.target)), *everywhere}
            for identity, kind in modules_around(node):
                labels |= {kind, *by_module[identity]}
            node.meta[CARRIED] = {**node.meta.get(CARRIED, {}), _LABELS: frozenset(labels)}


def labels_of(node: Node) -> set[str]:
    labels = set(node.meta.get(CARRIED, {}).get(_LABELS, ()))
    if isinstance(node.target, OpOverload):
        labels |= {operator_name(node), str(node.target), str(node.target.overloadpacket)}
    return labels


def with_exclusions(module: GraphModule, excluded: Collection[str]) -> GraphModule:
    """A copy in which they are marked, since other models may share this graph."""
    if not excluded:
        return module
    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta[IS_EXCLUDED] = not labels_of(node).isdisjoint(excluded)
    return GraphModule(module, graph)
