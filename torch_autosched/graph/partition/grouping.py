"""Partition a graph's operators into groups, each of which becomes one task."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_autosched.faults import Faults, brief
from torch_autosched.graph.constants import constant_nodes, frozen_nodes
from torch_autosched.graph.nodes import (
    first_argument,
    is_item,
    is_mutation,
    is_view,
)
from torch_autosched.graph.partition.drafts import Draft, Partition
from torch_autosched.graph.partition.fusion_rules import Edge, fusing_rule
from torch_autosched.graph.partition.group import Group, unsupported_reason
from torch_autosched.graph.sizes import Sizes
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.search.rules.traits import is_cheap_to_repeat

aten = torch.ops.aten
HANDED_ON_TAIL = "handed_on_tail"  # among the rules used, for a step that has moved from one group to the next


def partition(
    graph: Graph, device: torch.device, sizes: Sizes, frozen_weights: Collection[Node], faults: Faults, fuses: bool
) -> Partition:
    """Unless it `fuses`, each operator is a group of its own."""
    constants = constant_nodes(graph)
    result = Partition(sizes, constants, frozen_nodes(graph, frozen_weights, constants))
    draft_of: dict[Node, Draft] = {}
    order = {node: position for position, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if is_view(node, sizes):
            source = first_argument(node)
            result.base_of[node] = result.base_of.get(source, source)
            continue
        if is_item(node):
            if first_argument(node) in draft_of:
                draft_of[node] = draft_of[first_argument(node)]
            continue

        if node in result.constants or node in result.frozen:
            continue
        sources: dict[Draft, list[Node]] = {}
        for argument in node.all_input_nodes:
            if draft := draft_of.get(result.base_of.get(argument, argument)):
                sources.setdefault(draft, []).append(argument)
        new = _draft(node, device, result, faults)
        for draft in sorted(sources, key=lambda draft: not draft.has_product):
            if new and fuses and (rule := fusing_rule(Edge(draft, new, node, sources[draft], result))):
                result.rules_used.add(rule)
                new.take_in(draft, order)
            draft.is_open = False
        if new:
            for member in new.nodes:
                draft_of.update(dict.fromkeys([member, *filter(is_item, member.users)], new))
        elif is_mutation(node):
            for draft in draft_of.values():
                draft.is_open = False

    if not any(map(is_mutation, graph.nodes)):  # a step that moved past a write might read other values
        for draft in dict.fromkeys(draft_of.values()):
            if draft.has_product:
                _hand_on_tail(draft, draft_of, result, order)
    result.groups = [draft.nodes for draft in dict.fromkeys(draft_of.values())]
    return result


def _draft(node: Node, device: torch.device, result: Partition, faults: Faults) -> Draft | None:
    """The node as a group of its own, or None with the reason recorded."""
    try:
        if reason := unsupported_reason(node, device, result.sizes):
            raise DefinitionError(reason)
        group = Group([node], result.base_of, result.sizes)
        if not group.results:
            raise DefinitionError("nothing uses its results")
        program = group.program(list(group.results), "ieee")
    except Exception as error:  # a fault in one definition must not fail the model
        if isinstance(error.__cause__ or error, TypeError) and "'Size'" in str(error):
            error = DefinitionError("its definition needs a size that is known only at run time")
        if not isinstance(error, DefinitionError):
            faults.add(f"the definition of {node.target} raised {brief(error)}", "that call stays with PyTorch")
        result.reasons[node] = str(error) if isinstance(error, DefinitionError) else f"its definition raised {error!r}"
        return None
    reductions = [compute for compute in group.computes if compute.reducer]
    result.products.update(group.products)
    return Draft(
        [node],
        has_product=any(map(is_product, reductions)),
        has_reduction=bool(reductions),
        is_cheap=not reductions and all(map(is_cheap_to_repeat, group.computes)),
        is_copy=not reductions and all(isinstance(compute.body, Load) for compute in group.computes),
        checks_inputs=bool(program.allowed_values()),
    )


def _hand_on_tail(draft: Draft, draft_of: dict[Node, Draft], parts: Partition, order: dict[Node, int]) -> None:
    """A step on a result that is stored anyway goes with its reader, which saves storing a second one."""
    while len(draft.nodes) > 1 and _is_pointwise(last := draft.nodes[-1]):
        sources = (parts.base_of.get(source, source) for source in last.all_input_nodes)
        inside = [source for source in sources if draft_of.get(source) is draft]
        readers = parts.readers(last)
        heirs = {draft_of.get(reader) for reader, _ in readers}
        if len(heirs) != 1 or (heir := heirs.pop()) is None or heir.has_product or not inside:
            return
        if not all(any(draft_of.get(reader) is not draft for reader, _ in parts.readers(n)) for n in inside):
            return
        if not all(fusing_rule(Edge(Draft([last]), heir, reader, [view], parts)) for reader, view in readers):
            return
        parts.rules_used.add(HANDED_ON_TAIL)
        heir.nodes, draft_of[last] = sorted([draft.nodes.pop(), *heir.nodes], key=order.__getitem__), heir


def _is_pointwise(node: Any) -> bool:
    return torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default
