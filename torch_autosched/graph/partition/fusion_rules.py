"""When one kernel may do the work of two groups. Each rule repeats no work, or only what is cheap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from torch_autosched.graph.nodes import is_view, operator_name, tensors_of, value_of
from torch_autosched.graph.partition.drafts import Draft, Partition
from torch_autosched.graph.sizes import Sizes, expression

aten = torch.ops.aten
MAX_GROUP_SIZE = 24


@dataclass(frozen=True)
class Edge:
    """`node`, of the `consumer`, reads results of the `producer` through these `views`."""

    producer: Draft
    consumer: Draft
    node: Node
    views: list[Node]
    parts: Partition

    @cached_property
    def tensors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each view, with the result that it is a view of."""
        return [(value_of(view), value_of(self.parts.base_of.get(view, view))) for view in self.views]

    @cached_property
    def size(self) -> int:
        """The elements of the largest tensor that `node` reads or writes."""
        touched = (tensor for other in (self.node, *self.node.all_input_nodes) for tensor in tensors_of(other))
        return max(map(self.parts.sizes.numel, touched))

    @property
    def is_broadcast(self) -> bool:
        """Whether `node` reads an element of the producer's more than once."""
        return any(self.parts.sizes.numel(result) < self.size for _, result in self.tensors)

    @property
    def has_product(self) -> bool:
        return self.producer.has_product or self.consumer.has_product


def attention(edge: Edge) -> bool:
    """A softmax follows a product, or a second product follows that softmax. The scores are then never stored."""
    if not (edge.producer.has_product and edge.consumer.has_reduction):
        return False
    return _continues_attention(edge.producer, edge.node, edge.parts.sizes)


def epilogue(edge: Edge) -> bool:
    """An elementwise step works on a product's result while that is still in registers."""
    return edge.producer.has_product and not edge.consumer.has_reduction and not edge.is_broadcast


def operand_of_an_epilogue(edge: Edge) -> bool:
    """An epilogue's other operand is computed there too, if it has one element for each of the product's."""
    is_read_by_an_epilogue = edge.consumer.has_product and edge.node not in edge.parts.products
    return is_read_by_an_epilogue and not edge.producer.has_reduction and not edge.is_broadcast


def prologue(edge: Edge) -> bool:
    """A product computes a factor as it loads it, if nothing else needs that factor stored."""
    producer, node = edge.producer, edge.node
    if node not in edge.parts.products or producer.has_reduction or producer.checks_inputs:
        return False
    if operator_name(node) == "attention" and not producer.is_copy:  # it loads its keys once for each panel of queries
        return False
    readers = (reader for member in producer.nodes for reader, _ in edge.parts.readers(member))
    return all(reader is node or reader in producer.nodes for reader in readers)


def chain(edge: Edge) -> bool:
    """A step reads each element of the one before it once."""
    return not edge.has_product and not edge.is_broadcast


def cheap_broadcast(edge: Edge) -> bool:
    """A few simple operations are done again for each reader of an element, which costs less than a kernel."""
    return not edge.has_product and edge.is_broadcast and edge.producer.is_cheap


def row_statistic(edge: Edge) -> bool:
    """A reduction's result is broadcast back along the row that it was computed from, as in a norm."""
    if edge.has_product or not edge.is_broadcast or not edge.producer.has_reduction:
        return False
    return edge.size <= _largest_tensor(edge.producer, edge.parts.sizes)


RULES: list[Callable[[Edge], bool]] = [
    attention,
    epilogue,
    operand_of_an_epilogue,
    prologue,
    chain,
    cheap_broadcast,
    row_statistic,
]


def fusing_rule(edge: Edge) -> str | None:
    """The name of the first rule that allows it."""
    return next((rule.__name__ for rule in RULES if rule(edge)), None) if _can_be_one_task(edge) else None


def _can_be_one_task(edge: Edge) -> bool:
    """What every rule needs."""
    producer, consumer, sizes = edge.producer, edge.consumer, edge.parts.sizes
    if consumer.checks_inputs or not producer.is_open or len(producer.nodes) + len(consumer.nodes) > MAX_GROUP_SIZE:
        return False
    reads_a_slice = any(sizes.numel(view) < sizes.numel(result) for view, result in edge.tensors)
    return not reads_a_slice and all(_folds(view, result, sizes) for view, result in edge.tensors)


def _folds(view: torch.Tensor, base: torch.Tensor, sizes: Sizes) -> bool:
    """Whether indices worked out at the largest sizes hold at all: if strides are fixed, or sizes keep theirs."""

    def moving(tensor: torch.Tensor) -> list[tuple[Any, Any]]:
        dims = ((expression(size), expression(step)) for size, step in zip(tensor.shape, tensor.stride()))
        return [(size, step) for size, step in dims if size != 1 and step != 0]

    if all(sizes.varying(step) is None for tensor in (view, base) for _, step in moving(tensor)):
        return True
    ours, theirs = ({dim for dim in moving(tensor) if sizes.varying(dim[0]) is not None} for tensor in (view, base))
    return ours == theirs


def _continues_attention(producer: Draft, node: Node, sizes: Sizes) -> bool:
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


def _largest_tensor(draft: Draft, sizes: Sizes) -> int:
    return max(sizes.numel(t) for node in draft.nodes for other in node.all_input_nodes for t in tensors_of(other))
