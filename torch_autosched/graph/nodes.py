"""Questions about single fx nodes: what they return, what they are views of, and how much work they do."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.flop_counter import flop_registry

from torch_autosched.graph.sizes import Sizes, expression
from torch_autosched.own_operators.integer_product import int8_mm
from torch_autosched.torch_internals import OpOverload, schema_of, storage_id, tree_leaves

aten = torch.ops.aten
_UNMARKED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor)
_QUANTISED_PRODUCTS = (
    aten._int_mm.default, aten._scaled_mm.default, aten._scaled_mm_v2.default, aten._weight_int8pack_mm.default,
    aten._weight_int4pack_mm.default, aten._weight_int4pack_mm_for_cpu.default, int8_mm,
)  # fmt: skip
_GROUPED_PRODUCTS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")

IS_EXCLUDED = "autosched_is_excluded"  # in the meta of a node that the user leaves to PyTorch
CARRIED = "custom"  # tracing copies this entry of a node's meta to what it makes of that node
ALGORITHM = (
    "autosched_algorithm"  # in that entry: the name of a substitute or pass whose tensors have shapes of their own
)
IS_RETRACED = "autosched_retraced"  # a key of `meta`: the node's value comes from a pass, not from PyTorch's trace
UPDATE_GROUP = "autosched_update_group"  # a key of `meta`: the number of the group that a pass has put the node in


def value_of(node: Node) -> Any:
    """The fake tensor, or tuple of them, that tracing recorded."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def is_static(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def is_convolution(node: Node) -> bool:
    return node.target in (aten.convolution.default, aten.convolution_backward.default)


def storages(nodes: Iterable[Node]) -> set[int]:
    return {storage_id(t) for node in nodes for t in tensors_of(node) if t.layout == torch.strided}


def shares_memory(a: Node, b: Node) -> bool:
    return not storages([a]).isdisjoint(storages([b]))


def returns_a_view_of_an_input(graph: Graph) -> bool:
    return not storages(graph.find_nodes(op="placeholder")).isdisjoint(storages(graph.output_node().all_input_nodes))


def first_argument(node: Node) -> Node:
    argument = node.args[0]
    assert isinstance(argument, Node)
    return argument


def is_item(node: Node) -> bool:
    """Whether the node picks one result of an operator that has several."""
    return node.op == "call_function" and node.target is operator.getitem


def is_view(node: Node, sizes: Sizes) -> bool:
    """Whether the node only re-indexes the elements of its first argument, so that strides describe it."""
    if is_item(node):
        return isinstance(node.args[0], Node) and is_view(node.args[0], sizes)
    target = node.target
    if not isinstance(target, OpOverload) or not (target.is_view or target in _UNMARKED_VIEWS):
        return False
    # as_strided may reach elements that its argument does not have.
    if target is aten.as_strided.default or [n for n in node.all_input_nodes if tensors_of(n)] != list(node.args[:1]):
        return False
    source = value_of(first_argument(node))
    return isinstance(source, torch.Tensor) and all(
        sizes.knows(view)
        and sizes.knows(source)
        and sizes.varying(view.storage_offset() - source.storage_offset()) is None
        and storage_id(view) == storage_id(source)
        and (view.dtype, view.is_neg(), view.is_conj()) == (source.dtype, source.is_neg(), source.is_conj())
        for view in tensors_of(node)
    )


def operator_name(node: Node) -> str:
    """`softmax` for `aten._softmax.default`, and `attention` for each of its long-named forms."""
    assert isinstance(node.target, OpOverload)
    name = node.target.overloadpacket.__name__.strip("_").removeprefix("native_")
    if name.startswith("scaled_dot_product_"):
        return "attention_backward" if name.endswith("backward") else "attention"
    return name.partition("_legit")[0]


def is_attention(node: Node) -> bool:
    return operator_name(node) in ("attention", "attention_backward")


def origins(node: Node) -> set[str]:
    """The name of its operator, of any that tracing decomposed into it, and of the algorithm that it is a step of."""
    operators = (node.target, node.meta.get("original_aten"))
    names = {operator.overloadpacket.__name__ for operator in operators if isinstance(operator, OpOverload)}
    return names | set(filter(None, [node.meta.get(CARRIED, {}).get(ALGORITHM)]))


def flops(node: Node, sizes: Sizes) -> int:
    """Two for each multiply-add of a product; for other operators, one for each element of the result."""
    touched = [tensor for other in (node, *node.all_input_nodes) for tensor in tensors_of(other)]
    if not isinstance(node.target, OpOverload) or not all(map(sizes.knows, touched)):
        return 0
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
    if is_attention(node):  # PyTorch's formulas lack the CPU's, and in torch 2.11 refuse grouped heads
        is_backward = "backward" in node.target.name()
        names = [argument.name for argument in schema_of(node.target).arguments]
        query, key, value = tree_leaves(args[names.index("query") :])[:3]
        depth, width = query.shape[-1], value.shape[-1]
        products = 3 * depth + 2 * width if is_backward else depth + width  # the backward pass repeats the scores
        return sizes.largest(2 * prod(query.shape[:-1]) * key.shape[-2] * products)
    if node.target in _QUANTISED_PRODUCTS or (is_grouped_product(node) and value_of(node).dim() == 2):
        return 2 * sizes.numel(value_of(node)) * sizes.largest(value_of(first_argument(node)).shape[-1])
    if node.target.overloadpacket in flop_registry:
        with suppress(Exception):  # a figure for the report is no reason to fail a model
            return sizes.largest(flop_registry[node.target.overloadpacket](*args, **kwargs, out_val=value_of(node)))
    return sum(map(sizes.numel, tensors_of(node)[:1]))


def geometry(tensor: torch.Tensor) -> list[tuple[Any, Any]]:
    """Each size, with its stride if that matters."""
    dims = zip(map(expression, tensor.shape), map(expression, tensor.stride()))
    return [(size, 0 if size == 1 else step) for size, step in dims]


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    ours, theirs = ((storage_id(x), x.dtype, expression(x.storage_offset()), geometry(x)) for x in (a, b))
    return ours == theirs


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default


def is_widening_cast(node: Node) -> bool:
    if node.target is not aten._to_copy.default or node.kwargs.keys() - {"dtype"} or not node.all_input_nodes:
        return False
    source, result = value_of(first_argument(node)), value_of(node)
    return source.is_floating_point() and result.is_floating_point() and source.itemsize < result.itemsize


def is_quantised_product(node: Node) -> bool:
    return node.target in _QUANTISED_PRODUCTS


def left_factor(node: Any) -> Node | None:
    """Of a linear layer's product. None for any other node."""
    if is_quantised_product(node):
        return node.args[0]
    return node.args[-2] if node.target in (aten.mm.default, aten.addmm.default) else None


def is_grouped_product(node: Node) -> bool:
    """Transformers traces an operator of its own for the types that PyTorch's refuses to trace."""
    return isinstance(node.target, OpOverload) and node.target.name() in _GROUPED_PRODUCTS
