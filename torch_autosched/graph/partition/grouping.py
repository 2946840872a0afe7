"""Partition a graph's operators into groups, each of which becomes one task."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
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
    operator_name,
    tensors_of,
    value_of,
)
from torch_autosched.graph.partition.group import Group, unsupported_reason
from torch_autosched.graph.sizes import Sizes, expression
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.search.rules.traits import is_cheap_to_repeat, is_product

aten = torch.ops.aten
MAX_GROUP_SIZE = 24
RULES = (
    "attention",  # a softmax between two products
    "epilogue",  # a step on a product's result
    "operand of an epilogue",
    "prologue",  # a step on a product's factor
    "chain",  # a step that reads each element of the one before it once
    "cheap broadcast",
    "row statistic",
    "handed-on tail",
)


@dataclass(eq=False)
class _Draft:
    """A group runs where its last node stood, so it stays `open` only until a stranger reads from it."""

    nodes: list[Node]
    has_product: bool
    has_reduction: bool
    is_cheap: bool
    is_copy: bool
    checks_inputs: bool  # such as positions to gather at, so it takes no producer
    open: bool = True


@dataclass
class Partition:
    sizes: Sizes
    constants: set[Node]
    frozen: set[Node]
    rules_used: set[str] = field(default_factory=set)
    products: set[Node] = field(default_factory=set)
    groups: list[list[Node]] = field(default_factory=list)
    base_of: dict[Node, Node] = field(default_factory=dict)  # for each view, the node that owns the memory
    reasons: dict[Node, str] = field(default_factory=dict)  # for each operator left to PyTorch, why

    def readers(self, node: Node) -> list[tuple[Node, Node]]:
        """Each node that reads this one's memory, with the view of it that it reads."""
        return [
            pair for user in node.users for pair in (self.readers(user) if user in self.base_of else [(user, node)])
        ]


def partition(
    graph: Graph, device: torch.device, sizes: Sizes, frozen_weights: Collection[Node], faults: Faults, fuses: bool
) -> Partition:
    """Unless it `fuses`, each operator is a group of its own."""
    constants = constant_nodes(graph)
    result = Partition(sizes, constants, frozen_nodes(graph, frozen_weights, constants))
    draft_of: dict[Node, _Draft] = {}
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
        sources: dict[_Draft, list[Node]] = {}
        for argument in node.all_input_nodes:
            if draft := draft_of.get(result.base_of.get(argument, argument)):
                sources.setdefault(draft, []).append(argument)
        new = _draft(node, device, result, faults)
        for draft in sorted(sources, key=lambda draft: not draft.has_product):
            if new and fuses and (rule := _fusing_rule(draft, new, node, sources[draft], result)):
                result.rules_used.add(rule)
                new.nodes = sorted(draft.nodes + new.nodes, key=order.__getitem__)
                new.has_product |= draft.has_product
                new.has_reduction |= draft.has_reduction
                new.checks_inputs |= draft.checks_inputs
                new.is_cheap, new.is_copy = False, new.is_copy and draft.is_copy
            draft.open = False
        if new:
            for member in new.nodes:
                draft_of.update(dict.fromkeys([member, *filter(is_item, member.users)], new))
        elif is_mutation(node):
            for draft in draft_of.values():
                draft.open = False

    for draft in dict.fromkeys(draft_of.values()) if not any(map(is_mutation, graph.nodes)) else ():
        if draft.has_product:
            _hand_on_tail(draft, draft_of, result, order)
    result.groups = [draft.nodes for draft in dict.fromkeys(draft_of.values())]
    return result


def _draft(node: Node, device: torch.device, result: Partition, faults: Faults) -> _Draft | None:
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
    is_cheap = not reductions and all(map(is_cheap_to_repeat, group.computes))
    is_copy = not reductions and all(isinstance(compute.body, Load) for compute in group.computes)
    has_product, checks_inputs = any(map(is_product, reductions)), bool(program.allowed_values())
    result.products.update(group.products)
    return _Draft([node], has_product, bool(reductions), is_cheap, is_copy, checks_inputs)


def _hand_on_tail(draft: _Draft, draft_of: dict[Node, _Draft], parts: Partition, order: dict[Node, int]) -> None:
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
        alone = _Draft([last], False, False, False, False, False)
        if not all(_fusing_rule(alone, heir, reader, [view], parts) for reader, view in readers):
            return
        parts.rules_used.add("handed-on tail")
        heir.nodes, draft_of[last] = sorted([draft.nodes.pop(), *heir.nodes], key=order.__getitem__), heir


def _is_pointwise(node: Any) -> bool:
    return torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default


def _fusing_rule(producer: _Draft, consumer: _Draft, node: Node, read: list[Node], parts: Partition) -> str | None:
    """Which of the `RULES` lets one kernel do both, with no work repeated."""
    numel, pairs = parts.sizes.numel, [(value_of(view), value_of(parts.base_of.get(view, view))) for view in read]
    if consumer.checks_inputs or not producer.open or len(producer.nodes) + len(consumer.nodes) > MAX_GROUP_SIZE:
        return None
    if any(numel(view) < numel(base) or not _folds(view, base, parts.sizes) for view, base in pairs):
        return None  # a slice, or a reshape across a run-time size
    size = max(numel(tensor) for other in (node, *node.all_input_nodes) for tensor in tensors_of(other))
    is_broadcast = any(numel(base) < size for _, base in pairs)
    if producer.has_product and consumer.has_reduction:
        return "attention" if _continues_attention(producer, node, parts.sizes) else None
    if producer.has_product:
        return None if is_broadcast else "epilogue"
    if consumer.has_product and node not in parts.products:  # it has become an epilogue
        return None if producer.has_reduction or is_broadcast else "operand of an epilogue"
    if consumer.has_product:
        return "prologue" if _is_prologue(producer, node, parts) else None
    if not is_broadcast:
        return "chain"
    if producer.is_cheap:
        return "cheap broadcast"
    # A row's statistic is broadcast back along the row that it was computed from.
    return "row statistic" if producer.has_reduction and size <= _largest_tensor(producer, parts.sizes) else None


def _is_prologue(producer: _Draft, node: Node, parts: Partition) -> bool:
    """Whether the product can compute an operand as it loads it, so that the operand is never stored."""
    if (
        producer.has_reduction
        or producer.checks_inputs
        or (operator_name(node) == "attention" and not producer.is_copy)
    ):
        return False
    return all(reader is node or reader in producer.nodes for n in producer.nodes for reader, _ in parts.readers(n))


def _folds(view: torch.Tensor, base: torch.Tensor, sizes: Sizes) -> bool:
    """Whether indices worked out at the largest sizes hold at all: if strides are fixed, or sizes keep theirs."""

    def moving(tensor: torch.Tensor) -> list[tuple[Any, Any]]:
        dims = ((expression(size), expression(step)) for size, step in zip(tensor.shape, tensor.stride()))
        return [(size, step) for size, step in dims if size != 1 and step != 0]

    if all(sizes.varying(step) is None for tensor in (view, base) for _, step in moving(tensor)):
        return True
    ours, theirs = ({dim for dim in moving(tensor) if sizes.varying(dim[0]) is not None} for tensor in (view, base))
    return ours == theirs


def _continues_attention(producer: _Draft, node: Node, sizes: Sizes) -> bool:
    """Whether `node` is the softmax or the second product of a matmul, softmax and matmul."""
    softmaxes = [member for member in (*producer.nodes, node) if member.target is aten._softmax.default]
    if len(softmaxes) != 1 or softmaxes[0].args[1] not in (-1, value_of(softmaxes[0]).dim() - 1):
        return False
    last = softmaxes[0]
    while len(last.users) == 1 and (user := next(iter(last.users))).args[0] is last:
        if user.target in (aten.bmm.default, aten.mm.default):
            return node in (softmaxes[0], user)
        if not is_view(user, sizes) and user.target not in (aten.clone.default, aten._to_copy.default):
            break
        last = user
    return False


def _largest_tensor(draft: _Draft, sizes: Sizes) -> int:
    return max(sizes.numel(t) for node in draft.nodes for other in node.all_input_nodes for t in tensors_of(other))
