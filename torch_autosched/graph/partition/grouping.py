"""Partition a graph's operators into groups, each of which becomes one task."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node

from torch_autosched.faults import Faults, brief
from torch_autosched.graph.constants import constant_nodes, frozen_nodes
from torch_autosched.graph.nodes import (
    UPDATE_GROUP,
    first_argument,
    is_item,
    is_mutation,
    is_pointwise,
    is_view,
    storages,
    tensors_of,
)
from torch_autosched.graph.partition.drafts import Draft, Partition
from torch_autosched.graph.partition.fusion_rules import Edge, fusing_rule
from torch_autosched.graph.partition.group import Group, unsupported_reason
from torch_autosched.graph.partition.joining import JOINS
from torch_autosched.graph.quantised import unpacking_nodes
from torch_autosched.graph.sizes import Sizes
from torch_autosched.graph.writes import conflict, has_other_mutations, is_write
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.expr import Load, accessed, gathers, loads
from torch_autosched.search.rules.traits import is_cheap_to_repeat

HANDED_ON_TAIL = "handed_on_tail"  # among the rules used, for a step that has moved from one group to the next


def partition(
    graph: Graph,
    device: torch.device,
    sizes: Sizes,
    frozen_weights: Collection[Node],
    faults: Faults,
    fuses: bool,
    saves_launches: bool = False,
    settled: Collection[Node] = (),
) -> Partition:
    """Unless it `fuses`, each operator is a group of its own. The `settled` ones join no group."""
    constants = constant_nodes(graph)
    result = Partition(sizes, constants, frozen_nodes(graph, frozen_weights, constants), saves_launches)
    if fuses and (groups := _groups_of_updates(graph, device, result)):
        result.groups = groups
        return result
    result.unpacking = unpacking_nodes(graph)
    draft_of: dict[Node, Draft] = {}
    order = {node: position for position, node in enumerate(graph.nodes)}
    is_opaque = has_other_mutations(graph)
    written, users_of_written = storages(first_argument(n) for n in graph.nodes if is_write(n)), list[Node]()
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if is_view(node, sizes):
            result.base_of[node] = result.owner(first_argument(node))
            continue
        if is_item(node):
            if first_argument(node) in draft_of:
                draft_of[node] = draft_of[first_argument(node)]
            continue
        if node in result.constants or node in result.frozen:
            continue
        new = None if node in settled else _draft(node, device, result, faults, is_opaque)
        must_precede = []
        if written and written & storages(node.all_input_nodes):
            must_precede = [draft_of[n] for n in users_of_written if n in draft_of and conflict([n], node)]
            users_of_written.append(node)
        sources: dict[Draft, list[Node]] = {}
        for argument in node.all_input_nodes:
            if draft := draft_of.get(result.owner(argument)):
                sources.setdefault(draft, []).append(argument)
        for draft in sorted(sources, key=lambda draft: not draft.has_product):
            if new and fuses and (rule := fusing_rule(Edge(draft, new, node, sources[draft], result))):
                result.rules_used.add(rule)
                new.take_in(draft, order)
                new.is_open &= draft not in must_precede  # a later step might read the old values once more
            draft.is_open = False
        for draft in draft_of.values() if is_opaque and is_mutation(node) else must_precede:
            draft.is_open = False
        if new:
            for member in new.nodes:
                draft_of.update(dict.fromkeys([member, *filter(is_item, member.users)], new))
    drafts = list(dict.fromkeys(draft_of.values()))
    if fuses and not is_opaque:  # a step that moved past such a mutation might read other values
        for draft in (draft for draft in drafts if draft.has_product):
            _hand_on_tail(draft, draft_of, result, order)
        for join in JOINS if saves_launches else ():
            count, drafts = len(drafts), join(drafts, result, order)
            if len(drafts) < count:
                result.rules_used.add(join.__name__)
    result.groups = [draft.nodes for draft in drafts]
    return result


def _groups_of_updates(graph: Graph, device: torch.device, result: Partition) -> list[list[Node]]:
    """Those that a pass has made of all the graph's steps, if kernels can do each one."""
    groups: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if node.op != "call_function" or node in result.constants or node in result.frozen:
            continue
        if UPDATE_GROUP not in node.meta or unsupported_reason(node, device, result.sizes):
            return []
        groups.setdefault(node.meta[UPDATE_GROUP], []).append(node)
    return list(groups.values())


def _draft(node: Node, device: torch.device, result: Partition, faults: Faults, is_opaque: bool) -> Draft | None:
    """The node as a group of its own, or None with the reason recorded."""
    try:
        if reason := unsupported_reason(node, device, result.sizes):
            raise DefinitionError(reason)
        if is_opaque and is_mutation(node):
            raise DefinitionError("its graph changes which memory a tensor has")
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
    lookups = [gather for compute in group.computes for gather in gathers(compute.body)]
    in_memory = {*group.in_memory, *program.divisors, *(gather.table.buffer for gather in lookups)}
    in_memory |= {load.buffer for write in program.writes for load in (accessed(write.place), *loads(write.place))}
    positions = {load.buffer for gather in lookups for load in loads(gather)}
    result.tables[node] = {argument for argument, buffer in group.inputs.items() if buffer in in_memory}
    result.positions[node] = {argument for argument, buffer in group.inputs.items() if buffer in positions}
    ends_apart = any(map(program.is_apart, program.outputs))
    return Draft(
        [node],
        has_product=any(map(is_product, reductions)),
        has_reduction=bool(reductions),
        is_cheap=not reductions and all(map(is_cheap_to_repeat, group.computes)),
        is_copy=not reductions and all(isinstance(compute.body, Load) for compute in group.computes),
        has_lookups=bool(lookups or program.divisors),
        is_open=not ends_apart,
        ends_apart=ends_apart,
    )


def _hand_on_tail(draft: Draft, draft_of: dict[Node, Draft], parts: Partition, order: dict[Node, int]) -> None:
    """An epilogue's last steps go with their reader, if the product's kernel then stores less."""
    while tails := [
        (_stored_bytes(draft.nodes[: -len(t)], parts), t, heir) for t, heir in _tails(draft, draft_of, parts)
    ]:
        stored, tail, heir = min(tails, key=lambda option: option[0])
        if stored >= _stored_bytes(draft.nodes, parts):
            return
        parts.rules_used.add(HANDED_ON_TAIL)
        draft.nodes, heir.nodes = draft.nodes[: -len(tail)], sorted(tail + heir.nodes, key=order.__getitem__)
        draft_of.update(dict.fromkeys(tail, heir))


def _tails(draft: Draft, draft_of: dict[Node, Draft], parts: Partition) -> Iterator[tuple[list[Node], Draft]]:
    """Each run of last steps that a single other group reads and could take, with that group."""
    heirs: set[Draft | None] = set()
    for length in range(1, len(draft.nodes)):
        tail = draft.nodes[-length:]
        readers = [(reader, view) for reader, view in parts.readers(tail[0]) if reader not in tail]
        heirs |= {draft_of.get(reader) for reader, _ in readers}
        if not is_pointwise(tail[0]) or len(heirs) != 1 or (heir := next(iter(heirs))) is None or heir.has_product:
            return
        edges = (Edge(Draft(tail[:1]), heir, reader, [view], parts) for reader, view in readers)
        if not all(map(fusing_rule, edges)) or parts.is_disturbed(tail, until=heir.nodes[-1]):
            return
        yield tail, heir


def _stored_bytes(members: list[Node], parts: Partition) -> int:
    results = [node for member in members for node in (member, *filter(is_item, member.users))]
    stored = (node for node in results if any(reader not in results for reader, _ in parts.readers(node)))
    return sum(parts.sizes.numel(tensor) * tensor.itemsize for node in stored for tensor in tensors_of(node))
