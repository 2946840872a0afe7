"""An optimizer's step: a graph that only changes its inputs, element by element.

All that belongs to one parameter becomes one group, which reads each element before it writes any. Before it comes a
group for its scalars, such as Adam's corrections. Where launches cost, a group has several parameters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.nodes import IS_EXCLUDED, UPDATE_GROUP, first_argument, is_pointwise, is_static, value_of
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.writes import is_write
from torch_autosched.ops.definition import DEFINITIONS

aten = torch.ops.aten
_MOST_TENSORS = 96  # of one launch. With more, compiling it takes longer than all the launches that it saves.
Update = list[Node]


def group_updates(module: GraphModule, setting: Setting) -> GraphModule:
    steps = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    written = [first_argument(node) for node in steps if is_write(node)]
    if len(written) < 2 or not all(map(_is_plain_step, steps)) or not all(_suits(n, written) for n in steps):
        return module
    updates = _connected(steps, written)
    scalars, others = ([nodes for nodes in updates if _is_scalar(nodes[0]) is wanted] for wanted in (True, False))
    groups = [*_joined(scalars), *_joined(others)] if setting.target.backend.has_grid else [*scalars, *others]

    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for number, group in enumerate(groups):
        for node in sorted(group, key=is_write):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta[UPDATE_GROUP] = number
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return GraphModule(module, graph)


def _is_plain_step(node: Any) -> bool:
    if node.target not in DEFINITIONS or node.meta.get(IS_EXCLUDED):
        return False
    values = map(value_of, (node, *node.all_input_nodes))
    # Integer division checks its divisors in memory.
    if not all(isinstance(value, torch.Tensor) and is_static(value) and value.is_floating_point() for value in values):
        return False
    if node.target is aten.copy_.default:
        return node.args[0].op == "placeholder" and node.args[1].op != "placeholder"
    return is_pointwise(node) or node.target is aten.copy.default


def _is_scalar(node: Node) -> bool:
    return value_of(node).dim() == 0


def _suits(node: Node, written: Sequence[Node]) -> bool:
    """It broadcasts only scalars, and none that an earlier group will have overwritten."""
    others = (source for source in node.all_input_nodes if value_of(source).shape != value_of(node).shape)
    return all(_is_scalar(source) and source not in written for source in others)


def _connected(steps: Sequence[Node], written: Sequence[Node]) -> list[Update]:
    """Steps of one shape that read each other's results, or one written input."""
    links, leader = {*steps, *written}, {node: node for node in (*steps, *written)}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            node = leader[node]
        return node

    for node in steps:
        for source in node.all_input_nodes:
            if source in links and _is_scalar(source) == _is_scalar(node):
                leader[find(node)] = find(source)
    updates: dict[Node, Update] = {}
    for node in steps:
        updates.setdefault(find(node), []).append(node)
    return list(updates.values())


def _joined(updates: Sequence[Update]) -> Iterator[Update]:
    group, count = Update(), 0
    for update in updates:
        inputs = {source for node in update for source in node.all_input_nodes if source not in update}
        tensors = len(inputs) + sum(any(user not in update for user in node.users) for node in update)
        if group and count + tensors > _MOST_TENSORS:
            yield group
            group, count = [], 0
        group, count = group + update, count + tensors
    if group:
        yield group
