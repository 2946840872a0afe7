"""Finished groups that become one task although no fusion rule links them, because that saves a launch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_autosched.graph.nodes import first_argument, is_item, left_factor, tensors_of, value_of
from torch_autosched.graph.partition.drafts import Draft, Partition
from torch_autosched.graph.writes import conflict, is_write

aten = torch.ops.aten
_MOST_NODES = 64
_MOST_DECODED_ROWS = 8  # with more, each program would spend as long on the norm as on its share of the weights
_SMALL_GROUP = 1 << 20  # elements; its launch takes longer than its work
Order = Mapping[Node, int]


def siblings(drafts: Sequence[Draft], parts: Partition, order: Order) -> list[Draft]:
    """Products of one operand are launched together, each with its own weights and epilogue, as q, k and v are."""
    kept, latest = list[Draft](), dict[Node, Draft]()
    for draft in sorted(drafts, key=lambda draft: order[draft.nodes[-1]]):
        operand = _shared_operand(draft, parts)
        earlier = latest.get(parts.owner(operand)) if operand else None
        if operand and earlier and _are_siblings(earlier, draft, parts) and _can_join(earlier, draft, parts):
            draft.take_in(earlier, order)
            kept.remove(earlier)
        if operand:
            latest[parts.owner(operand)] = draft
        kept.append(draft)
    return kept


def norm_before_decoding(drafts: Sequence[Draft], parts: Partition, order: Order) -> list[Draft]:
    """Where products have only a few rows, each of their programs works out the norm of those rows for itself."""
    draft_of = {node: draft for draft in drafts for member in draft.nodes for node in (member, *_items(member))}
    joined = set()
    for draft in drafts:
        operand = _shared_operand(draft, parts)
        norm = draft_of.get(parts.owner(operand)) if operand else None
        if not operand or not norm or norm is draft or norm.has_product or norm.has_lookups or norm.ends_apart:
            continue
        is_small = max(map(parts.sizes.numel, _read_whole(norm)), default=0) <= parts.sizes.numel(value_of(operand))
        has_few_rows = parts.sizes.largest(value_of(operand).shape[0]) <= _MOST_DECODED_ROWS
        is_private = all(reader in parts.products and reader in draft.nodes for reader in _outside_readers(norm, parts))
        is_pure = not any(map(is_write, norm.nodes))
        if is_small and has_few_rows and is_private and is_pure and _can_wait(norm, draft, parts):
            draft.take_in(norm, order)
            joined.add(norm)
    return [draft for draft in drafts if draft not in joined]


def sum_of_an_operand(drafts: Sequence[Draft], parts: Partition, order: Order) -> list[Draft]:
    """A matrix's columns are summed beside a product along those same columns, as a linear layer's gradients are."""
    products = [draft for draft in drafts if sum(node in parts.products for node in draft.nodes) == 1]
    joined = set()
    for draft in (draft for draft in drafts if _sums_columns(draft)):
        matrix = first_argument(draft.nodes[0])
        for product in (product for product in products if _multiplies_columns(product, matrix, parts)):
            earlier, later = sorted((draft, product), key=lambda one: order[one.nodes[-1]])
            if _can_join(earlier, later, parts):
                product.take_in(draft, order)
                joined.add(draft)
                products.remove(product)
                break
    return [draft for draft in drafts if draft not in joined]


def neighbours(drafts: Sequence[Draft], parts: Partition, order: Order) -> list[Draft]:
    """Groups that follow each other and share an input are launched together, as two RoPEs are.

    They must be elementwise, or too small to gain from warps of their own.
    """
    kept: list[Draft] = []
    for draft in sorted(drafts, key=lambda draft: order[draft.nodes[-1]]):
        if kept and _are_neighbours(kept[-1], draft, parts) and _can_join(kept[-1], draft, parts):
            draft.take_in(kept.pop(), order)
        kept.append(draft)
    return kept


JOINS: list[Callable[[Sequence[Draft], Partition, Order], list[Draft]]] = [
    siblings,
    norm_before_decoding,
    sum_of_an_operand,
    neighbours,
]


def _shared_operand(draft: Draft, parts: Partition) -> Node | None:
    """The left factor, if the group's products are all linear layers on that one, and it is computed elsewhere."""
    products = [node for node in draft.nodes if node in parts.products]
    operands: list[Any] = list(map(left_factor, products))
    if not operands or None in operands or any(parts.owner(operand) in draft.nodes for operand in operands):
        return None
    return operands[0] if all(parts.hold_the_same(operands[0], other) for other in operands) else None


def _are_siblings(a: Draft, b: Draft, parts: Partition) -> bool:
    operands: list[Any] = [_shared_operand(draft, parts) for draft in (a, b)]
    return parts.hold_the_same(*operands)


def _sums_columns(draft: Draft) -> bool:
    node = draft.nodes[0]
    if len(draft.nodes) > 1 or node.target is not aten.sum.dim_IntList:
        return False
    matrix = value_of(first_argument(node))
    return matrix.dim() == 2 and node.args[1] in ([0], [-2]) and matrix.is_contiguous()


def _multiplies_columns(draft: Draft, matrix: Node, parts: Partition) -> bool:
    """Whether its product sums over the matrix's rows, which are computed elsewhere."""
    product: Any = next(node for node in draft.nodes if node in parts.products)
    if product.target not in (aten.mm.default, aten.addmm.default) or parts.owner(matrix) in draft.nodes:
        return False
    left = product.args[-2]
    is_transposed = left.target in (aten.t.default, aten.permute.default) and value_of(left).stride(0) == 1
    return parts.hold_the_same(product.args[-1], matrix) or (is_transposed and left.args[0] is matrix)


def _are_neighbours(a: Draft, b: Draft, parts: Partition) -> bool:
    if a.has_product or b.has_product:
        return False
    ours, theirs = ({_maker(source, parts) for node in x.nodes for source in node.all_input_nodes} for x in (a, b))
    is_small = all(parts.sizes.numel(value) <= _SMALL_GROUP for x in (a, b) for value in _read_whole(x))
    return not ours.isdisjoint(theirs) and (is_small or not (a.has_reduction or b.has_reduction))


def _maker(node: Node, parts: Partition) -> Node:
    """The results of one sort count as one input, since they are ready together."""
    owner = parts.owner(node)
    return first_argument(owner) if is_item(owner) and first_argument(owner) in parts.reasons else owner


def _read_whole(draft: Draft) -> list[Tensor]:
    """That leaves out a cache, of which a write touches little."""
    operands = (source for node in draft.nodes for source in node.all_input_nodes[is_write(node) :])
    return [tensor for source in operands for tensor in tensors_of(source)]


def _can_join(earlier: Draft, later: Draft, parts: Partition) -> bool:
    """Their programs run in no particular order, so neither may need the other's results."""
    is_independent = not any(reader in later.nodes for reader in _outside_readers(earlier, parts))
    is_independent &= not any(conflict(earlier.nodes, node) for node in later.nodes)
    return is_independent and _can_wait(earlier, later, parts)


def _can_wait(earlier: Draft, later: Draft, parts: Partition) -> bool:
    """Whether it may run where `later` does. A reader's own group is no help, as that may be left to PyTorch."""
    end, readers = later.nodes[-1], _outside_readers(earlier, parts)
    if len(earlier.nodes) + len(later.nodes) > _MOST_NODES or parts.is_disturbed(earlier.nodes, until=end):
        return False
    return all(reader in later.nodes or reader > end for reader in readers)


def _outside_readers(draft: Draft, parts: Partition) -> list[Node]:
    results = [node for member in draft.nodes for node in (member, *_items(member))]
    return [reader for node in results for reader, _ in parts.readers(node) if reader not in results]


def _items(node: Node) -> list[Node]:
    return list(filter(is_item, node.users))
