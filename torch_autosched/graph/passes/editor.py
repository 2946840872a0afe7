"""Copy a graph while a rule replaces some results with equal ones that may be laid out differently."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_autosched.graph.nodes import (
    IS_EXCLUDED,
    IS_RETRACED,
    first_argument,
    geometry,
    is_attention,
    is_item,
    shares_memory,
    tensors_of,
    value_of,
)
from torch_autosched.graph.sizes import expression, hint
from torch_autosched.ops.definition import DEFINITIONS
from torch_autosched.own_operators import TRUSTED_NAMESPACES
from torch_autosched.torch_internals import FakeTensor, FakeTensorMode, enable_python_dispatcher, without_autocast

aten = torch.ops.aten
# The views whose values do not depend on their argument's strides.
_PLAIN_VIEWS = {
    aten.permute, aten.transpose, aten.t, aten.expand, aten.slice, aten.select, aten.squeeze, aten.unsqueeze,
    aten.split, aten.split_with_sizes, aten.unbind, aten.alias, aten.detach,
}  # fmt: skip
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_ATTENTION_ALIGNMENT = 8


class Editor:
    """A new layout spreads through operators that do not care. Any other, and the caller, gets the traced one.

    If it `keeps_notes`, a new node gets the `meta` of the one that it was made for, which a partitioner goes by.
    """

    def __init__(
        self, module: GraphModule, rule: Callable[[Editor, Node], Node | None], keeps_notes: bool = False
    ) -> None:
        self._keeps_notes, self._notes = keeps_notes, dict[str, Any]()
        self._module, self._rule, self._graph = module, rule, Graph()
        self._copies: dict[Node, Node] = {}
        self._restored: dict[Node, Node] = {}
        traced = (t for node in module.graph.nodes for t in tensors_of(node) if isinstance(t, FakeTensor))
        self._fake_mode = next(traced).fake_mode

    def edited(self) -> GraphModule:
        for node in self._module.graph.nodes:
            if self._keeps_notes and node.op != "output":
                self._notes = {key: note for key, note in node.meta.items() if key != "tensor_meta"}
            self.copy(node)
            if [user.op for user in node.users] == ["output"] and not _is_alias(node):
                # A kernel runs where its last step stands. At the graph's end it would hold its operands until then.
                self._as_traced(node)
        self._graph.eliminate_dead_code()
        return GraphModule(self._module, self._graph)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Add an operator, on nodes of the new graph."""
        value = traced_value(self._fake_mode, target, args, kwargs)
        if target in _RESHAPES:
            _require_the_same_elements(value_of(args[0]), value, hint)
        node = self._graph.call_function(target, args, kwargs)
        node.meta |= {**self._notes, "val": value, IS_RETRACED: True}
        return node

    def copy(self, node: Node) -> Node:
        """The new graph's node with the same values, in whatever layout."""
        if node not in self._copies:
            self._copies[node] = copy = self._rule(self, node) or self.carried_over(node)
            if node.meta.get(IS_EXCLUDED) and copy.target is node.target:
                copy.meta[IS_EXCLUDED] = True
        return self._copies[node]

    def carried_over(self, node: Node) -> Node:
        """A copy that the rule has no say in."""
        if all(value_of(self.copy(source)) is value_of(source) for source in node.all_input_nodes):
            return self._graph.node_copy(node, self.copy)
        if self._takes_any_layout(node):
            with suppress(RuntimeError, ValueError):  # a reshape that these strides do not allow
                copy = self._redo(node, self.copy)
                if _shapes(copy) != _shapes(node):
                    raise ValueError("its fake version has taken a size from the example, which nothing guards")
                if node.target in _RESHAPES:
                    _require_the_same_elements(value_of(first_argument(copy)), value_of(copy), expression)
                if not _is_alias(node) and _layout(copy) == _layout(node) and not any(map(is_item, node.users)):
                    copy.meta["val"] = value_of(node)  # nothing after it needs to change
                return copy
        if _is_alias(node):
            return self._as_traced(node)
        return self._graph.node_copy(node, self._as_traced)

    def _redo(self, node: Node, source: Callable[[Node], Node]) -> Node:
        return self.call(node.target, *map_arg(node.args, source), **map_arg(node.kwargs, source))

    def _takes_any_layout(self, node: Node) -> bool:
        if is_item(node) or is_plain_view(node):
            return True
        if node.target not in DEFINITIONS or node.target.namespace not in TRUSTED_NAMESPACES:  # type: ignore[union-attr]
            return False
        moved = (self.copy(n) for n in node.all_input_nodes if _layout(self.copy(n)) != _layout(n))
        return not is_attention(node) or all(_suits_attention(value_of(n)) for n in moved)

    def _as_traced(self, node: Node) -> Node:
        if node not in self._restored:
            self._restored[node] = self._redo(node, self._as_traced) if _is_alias(node) else self._relaid(node)
        return self._restored[node]

    def _relaid(self, node: Node) -> Node:
        copy, traced = self.copy(node), value_of(node)
        if _layout(copy) == _layout(node):
            return copy
        # A written input stands for its later versions. A view of one may count on its gaps, which no clone has.
        if geometry(value_of(copy)) == geometry(traced) and not _is_dense(traced):
            return copy
        order = sorted(range(traced.dim()), key=lambda dim: -hint(traced.stride(dim)))
        if order == sorted(order):
            return self.call(aten.clone.default, copy, memory_format=torch.contiguous_format)
        permuted = self.call(aten.permute.default, copy, order)
        dense = self.call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, dense, [order.index(dim) for dim in range(len(order))])


def traced_value(fake_mode: FakeTensorMode, target: Any, args: Any, kwargs: Any) -> Any:
    """What a call on these nodes would give."""
    unguarded = fake_mode.shape_env.suppress_guards() if fake_mode.shape_env else nullcontext()
    # Without the Python dispatcher, some operators would get their C++ versions, which fix every size.
    with fake_mode, unguarded, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        return target(*map_arg(args, value_of), **map_arg(kwargs, value_of))


def is_plain_view(node: Node) -> bool:
    return node.target in _RESHAPES or getattr(node.target, "overloadpacket", None) in _PLAIN_VIEWS


def _is_alias(node: Node) -> bool:
    if is_item(node):
        return _is_alias(first_argument(node))
    return any(shares_memory(node, source) for source in node.all_input_nodes)


def _require_the_same_elements(source: torch.Tensor, view: torch.Tensor, number: Callable[[Any], Any]) -> None:
    """With run-time sizes, a fake `view` overlooks a gap beside an axis of size 1, and goes by the example's sizes."""

    def runs(tensor: torch.Tensor) -> list[list[Any]]:
        """The length and step of each stretch of evenly spaced elements, innermost first."""
        found: list[list[Any]] = []
        for size, step in reversed([(number(a), number(b)) for a, b in zip(tensor.shape, tensor.stride())]):
            if size != 1 and found and sympy.expand(found[-1][0] * found[-1][1] - step) == 0:
                found[-1][0] *= size
            elif size != 1:
                found.append([size, step])
        return [list(map(sympy.expand, run)) for run in found]

    if hint(source.numel()) and runs(source) != runs(view):
        raise ValueError("these strides allow no such view")


def _is_dense(tensor: torch.Tensor) -> bool:
    last = sum((hint(size) - 1) * hint(stride) for size, stride in zip(tensor.shape, tensor.stride()))
    return last + 1 == hint(tensor.numel())


def _shapes(node: Node) -> list[Any]:
    return [list(map(expression, tensor.shape)) for tensor in tensors_of(node)]


def _layout(node: Node) -> list[Any]:
    tensors = (tensor for tensor in tensors_of(node) if tensor.layout == torch.strided)
    return [[*map(expression, (*t.shape, *t.stride(), t.storage_offset())), _storage_bytes(t)] for t in tensors]


def _storage_bytes(tensor: torch.Tensor) -> Any:
    """Multiplied out, since PyTorch writes the same count as `a * b` here and as `(a - 1) * b + b` there."""
    count = expression(tensor.untyped_storage().nbytes())
    return count if isinstance(count, int) else sympy.expand(count)


def _suits_attention(tensor: torch.Tensor) -> bool:
    """The library's kernels assume this of their inputs without checking."""
    *outer, inner = map(expression, tensor.stride())
    return inner == 1 and all(n % _ATTENTION_ALIGNMENT == 0 for n in (*outer, expression(tensor.storage_offset())))
