"""When one kernel may do the work of two groups. Each rule repeats no work, or only what is cheap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from torch_autosched.graph.nodes import (
    first_argument,
    geometry,
    is_pointwise,
    is_static,
    is_view,
    left_factor,
    operator_name,
    shares_memory,
    tensors_of,
    value_of,
)
from torch_autosched.graph.partition.drafts import Draft, Partition
from torch_autosched.graph.partition.group import Group
from torch_autosched.graph.sizes import Sizes, expression
from torch_autosched.graph.writes import conflict, is_write
from torch_autosched.lowering.errors import DefinitionError

aten = torch.ops.aten
MAX_GROUP_SIZE = 24
# Twice as large. Cutting attention in two would store its scores, and cutting a quantisation the unrounded values.
_WORTH_LARGER_GROUPS = (aten.bmm.default, aten.amax.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_LONGEST_HALF = 128  # of a row whose halves one tile must hold
_SMALL_SHARE = 64  # a vector is small if so many readers share each of its elements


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
        """The elements of the largest tensor that `node` reads or writes whole."""
        whole = {self.node, *self.node.all_input_nodes}
        if is_write(self.node) and self.node.target is not aten.copy_.default:
            whole -= {self.node, self.node.args[0]}
        return max(self.parts.sizes.numel(tensor) for other in whole for tensor in tensors_of(other))

    @property
    def reads_a_slice(self) -> bool:
        return any(self.parts.sizes.numel(view) < self.parts.sizes.numel(result) for view, result in self.tensors)

    @property
    def gives_positions(self) -> bool:
        return not self.parts.positions[self.node].isdisjoint(self.views)

    def products_of(self, draft: Draft) -> list[Node]:
        return [node for node in draft.nodes if node in self.parts.products]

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


def halves(edge: Edge) -> bool:
    """A step reads one half of each short row of a product or a norm, or joins two halves, as RoPE does."""
    products, numel = edge.products_of(edge.producer), edge.parts.sizes.numel
    is_suitable = left_factor(products[0]) if products else edge.producer.has_reduction
    if not edge.parts.saves_launches or edge.consumer.has_reduction or not is_suitable:
        return False
    whole = numel(value_of(products[0])) if products else _largest_tensor(edge.producer, edge.parts.sizes)
    are_halves = all(2 * numel(view) == whole and is_static(view) for view, _ in edge.tensors)
    is_short = all(view.dim() and view.shape[-1] <= _LONGEST_HALF for view, _ in edge.tensors) if are_halves else False
    return is_short and edge.size == (whole if edge.node.target is aten.cat.default else whole // 2)


def twin_products(edge: Edge) -> bool:
    """An epilogue combines two products of one operand, as gate and up are. Only the combination is stored."""
    pair = edge.products_of(edge.producer) + edge.products_of(edge.consumer)
    if len(pair) != 2 or edge.node in pair or edge.is_broadcast:
        return False
    members = [*edge.producer.nodes, *edge.consumer.nodes]
    readers = (reader for node in members if node is not edge.node for reader, _ in edge.parts.readers(node))
    if not edge.parts.saves_launches and not all(reader in members for reader in readers):
        return False  # others need what would have gone unstored, as a backward pass does
    first, second = map(left_factor, pair)
    are_experts = all(node.target is aten.bmm.default for node in pair) and edge.producer.has_lookups
    is_shared = (
        edge.parts.hold_the_same(first, second) if first and second else are_experts and edge.consumer.has_lookups
    )
    return bool(is_shared) and geometry(value_of(pair[0])) == geometry(value_of(pair[1])) and is_pointwise(edge.node)


def operand_of_an_epilogue(edge: Edge) -> bool:
    """An epilogue's other operand is computed there too, if it has one element for each of the product's."""
    is_read_by_an_epilogue = edge.consumer.has_product and edge.node not in edge.parts.products
    return is_read_by_an_epilogue and not edge.producer.has_reduction and not edge.is_broadcast


def prologue(edge: Edge) -> bool:
    """A product computes a factor as it loads it, if nothing else needs that factor stored."""
    producer, node = edge.producer, edge.node
    if (
        node not in edge.parts.products
        or producer.has_reduction
        or producer.has_lookups
        or any(map(is_write, producer.nodes))
    ):
        return False
    if operator_name(node) == "attention_backward":
        return False  # each operand is read by both of its chains
    is_mask = edge.parts.saves_launches and set(edge.views).isdisjoint(node.args[:3])
    if operator_name(node) == "attention" and not (producer.is_copy or is_mask):
        return False  # it loads its keys once for each panel of queries
    return _has_one_reader(edge)


def unpacking(edge: Edge) -> bool:
    """The steps that widen quantised weights stay together, however often each code is read, to join their product."""
    return edge.node in edge.parts.unpacking and not edge.parts.unpacking.isdisjoint(edge.producer.nodes)


def picked_factor(edge: Edge) -> bool:
    """A batched product picks its own rows, or its matrices from a stack, as a mixture's experts do."""
    producer = edge.producer
    if edge.node.target is not aten.bmm.default or not producer.has_lookups or producer.has_reduction:
        return False
    return not any(map(is_write, producer.nodes)) and _has_one_reader(edge)


def _has_one_reader(edge: Edge) -> bool:
    readers = (reader for member in edge.producer.nodes for reader, _ in edge.parts.readers(member))
    return all(reader is edge.node or reader in edge.producer.nodes for reader in readers)


def chain(edge: Edge) -> bool:
    """A step reads each element of the one before it once."""
    return not edge.has_product and not edge.is_broadcast


def cheap_broadcast(edge: Edge) -> bool:
    """A few simple operations are done again for each reader of an element, which costs less than a kernel."""
    return not edge.has_product and edge.is_broadcast and edge.producer.is_cheap


def small_vector(edge: Edge) -> bool:
    """A short vector, such as a scale for each channel, is worked out by the kernel that broadcasts it."""
    producer, numel = edge.producer, edge.parts.sizes.numel
    if not edge.parts.saves_launches or producer.has_reduction or edge.node in edge.parts.products:
        return False
    return _has_one_reader(edge) and all(_SMALL_SHARE * numel(value_of(node)) <= edge.size for node in producer.nodes)


def positions(edge: Edge) -> bool:
    """A gather picks its own positions from among others, as a loss puts 0 in the place of an ignored label."""
    if edge.producer.has_reduction or not edge.gives_positions:
        return False
    group = Group([*edge.producer.nodes, edge.node], edge.parts.base_of, edge.parts.sizes)
    try:
        group.program([node for node in group.results if node is edge.node or is_write(node)], "ieee")
    except DefinitionError:  # they are worked out, and not just picked
        return False
    return True


def row_statistic(edge: Edge) -> bool:
    """A reduction's result is broadcast back along the row that it was computed from, as in a norm."""
    if edge.has_product or not edge.is_broadcast or not edge.producer.has_reduction:
        return False
    return edge.size <= _largest_tensor(edge.producer, edge.parts.sizes)


def terms_of_a_sequence(edge: Edge) -> bool:
    """A scan or a scatter works out its terms as it goes, and a scatter also the values that it starts from."""
    is_read_once = all(edge.parts.sizes.numel(view) == edge.parts.sizes.numel(result) for view, result in edge.tensors)
    is_plain = not edge.producer.has_reduction and not any(map(is_write, edge.producer.nodes))
    return edge.consumer.ends_apart and is_plain and (is_read_once or edge.producer.is_cheap)


RULES: list[Callable[[Edge], bool]] = [
    attention,
    epilogue,
    halves,
    twin_products,
    operand_of_an_epilogue,
    prologue,
    unpacking,
    picked_factor,
    chain,
    cheap_broadcast,
    small_vector,
    positions,
    row_statistic,
    terms_of_a_sequence,
]


def fusing_rule(edge: Edge) -> str | None:
    """The name of the first rule that allows it."""
    if not _can_be_one_task(edge):
        return None
    rules = RULES
    if edge.consumer.ends_apart:
        rules = [rule for rule in rules if rule is terms_of_a_sequence]
    if edge.reads_a_slice:
        rules = [rule for rule in rules if rule is halves]
    if edge.gives_positions:
        rules = [rule for rule in rules if rule is positions]
    return next((rule.__name__ for rule in rules if rule(edge)), None)


def _can_be_one_task(edge: Edge) -> bool:
    """What every rule needs."""
    producer, consumer, parts = edge.producer, edge.consumer, edge.parts
    members = [node for node in (*producer.nodes, *consumer.nodes) if node not in parts.unpacking]
    is_costly_to_cut = any(node.target in _WORTH_LARGER_GROUPS for node in members)
    if not producer.is_open or len(members) > MAX_GROUP_SIZE * (1 + is_costly_to_cut):
        return False
    if any(conflict(producer.nodes, node) for node in consumer.nodes) and not _reads_what_it_overwrites(edge):
        return False
    is_needed_in_memory = not parts.tables[edge.node].isdisjoint(edge.views)
    return not is_needed_in_memory and all(_folds(view, result, parts.sizes) for view, result in edge.tensors)


def _reads_what_it_overwrites(edge: Edge) -> bool:
    """Whether the old value of each element goes into its own new value and nowhere else, as in `x.mul_(2)`.

    Every schedule then reads an element before it writes it.
    """
    write, members = edge.node, edge.producer.nodes
    if write.target is not aten.copy_.default or any(map(is_write, members)):
        return False
    destination = first_argument(write)
    shape, changing = [size for size, _ in geometry(value_of(destination))], list[Node]()
    for node in (*members, write):
        old = [source for source in node.all_input_nodes if shares_memory(source, destination)]
        new = [source for source in node.all_input_nodes if edge.parts.owner(source) in changing]
        if not old and not new:
            continue
        is_one_to_one = (node is write or is_pointwise(node)) and [n for n, _ in geometry(value_of(node))] == shape
        reads_its_own = all(edge.parts.hold_the_same(source, destination) for source in old) and set(new) <= {*changing}
        if not (is_one_to_one and reads_its_own):
            return False
        changing.append(node)
    return all(any(user in changing for user in node.users) for node in changing[:-1])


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
    softmaxes = [member for member in (*producer.nodes, node) if member.target in _SOFTMAXES]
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
