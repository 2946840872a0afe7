"""Rewrites that move work onto frozen weights, where it is done once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.nodes import first_argument, is_item, shares_memory, value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.sizes import expression

aten = torch.ops.aten


def fold_weights(module: GraphModule, setting: Setting) -> GraphModule:
    frozen = setting.frozen_nodes(module.graph)
    return Editor(module, Folding(module, frozen)).edited() if frozen else module


class Folding:
    """A rule for an `Editor`. `frozen` are the nodes that are the same at every call."""

    def __init__(self, module: GraphModule, frozen: Collection[Node]) -> None:
        self._frozen = frozen
        self._merged: dict[Node, Node] = {}
        by_input: dict[Any, list[Node]] = defaultdict(list)
        for node in filter(self._is_bare_linear, module.graph.nodes):
            by_input[node.target, _elements(node.args[-2])].append(node)
        self._siblings = {node: group for group in by_input.values() if len(group) > 1 for node in group}

    def __call__(self, editor: Editor, node: Node) -> Node | None:
        if node in self._siblings:
            if node not in self._merged:
                self._merged |= _merged_linears(editor, self._siblings[node])
            return self._merged[node]
        if is_item(node) and node.args[1] == 0 and self._is_foldable_norm(first_argument(node)):
            return _folded_norm(editor, first_argument(node))
        return None

    def _are_frozen(self, arguments: Any) -> bool:
        return all(argument in self._frozen for argument in arguments if isinstance(argument, Node))

    def _is_bare_linear(self, node: Any) -> bool:
        """Whether it has frozen weights, and no epilogue that merging would cut off."""
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return False
        *bias, x, weight = node.args
        if x in self._frozen or not self._are_frozen([*bias, weight]):
            return False
        readers = list(_readers(node))
        has_epilogue = len(readers) == 1 and torch.Tag.pointwise in getattr(readers[0].target, "tags", ())
        return not has_epilogue and all(value_of(b).shape == value_of(weight).shape[1:] for b in bias)

    def _is_foldable_norm(self, norm: Node) -> bool:
        if norm.target is not aten._native_batch_norm_legit_no_training.default:
            return False
        source = first_argument(norm)
        is_plain = source.target is aten.convolution.default and not source.args[6] and len(source.users) == 1
        return is_plain and self._are_frozen(source.args[1:] + norm.args[1:])


def _elements(node: Any) -> Hashable:
    """Equal for nodes that hold the same at every call. Two inputs that share memory in the example may not later."""
    owner, x = node, value_of(node)
    while _is_plain_view(owner):
        owner = first_argument(owner)
    layout = map(expression, (*x.shape, *x.stride(), x.storage_offset()))
    return owner, x.dtype, x.is_conj(), x.is_neg(), *layout


def _is_plain_view(node: Node) -> bool:
    """`as_strided` may count its offset from the storage's start, which nothing guards."""
    if node.op != "call_function" or node.target is aten.as_strided.default:
        return False
    is_builtin = is_item(node) or getattr(node.target, "namespace", None) == "aten"
    return is_builtin and bool(node.args) and isinstance(source := node.args[0], Node) and shares_memory(node, source)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if user.op != "output" and shares_memory(user, node) else [user]


def _merged_linears(editor: Editor, linears: list[Any]) -> dict[Node, Node]:
    """Several products of one input as slices of a single one, as attention's three projections can be."""
    call, first = editor.call, linears[0]
    rows = [call(aten.t.default, editor.copy(linear.args[-1])) for linear in linears]
    operands = [editor.copy(first.args[-2]), call(aten.t.default, call(aten.cat.default, rows))]
    if first.target is aten.addmm.default:
        operands.insert(0, call(aten.cat.default, [editor.copy(linear.args[0]) for linear in linears]))
    merged = call(first.target, *operands)
    ends = list(accumulate((value_of(weight).shape[0] for weight in rows), initial=0))
    return {linear: call(aten.slice.Tensor, merged, 1, *ends[n : n + 2]) for n, linear in enumerate(linears)}


def _folded_norm(editor: Editor, norm: Any) -> Node:
    """`(conv(x, w) + b - mean) * scale + shift` as `conv(x, w * scale) + ((b - mean) * scale + shift)`."""
    call = editor.call
    x, weight, bias, *settings = map_arg(norm.args[0].args, editor.copy)
    gain, shift, mean, variance, _, eps = map_arg(norm.args[1:], editor.copy)
    dtype, rank = value_of(weight).dtype, value_of(weight).dim()
    wide = torch.promote_types(dtype, torch.float32)

    def converted(node: Node, to: torch.dtype = wide) -> Node:
        return node if value_of(node).dtype is to else call(aten._to_copy.default, node, dtype=to)

    scale = call(aten.rsqrt.default, call(aten.add.Tensor, converted(variance), eps))
    scale = scale if gain is None else call(aten.mul.Tensor, scale, converted(gain))
    offset = call(aten.neg.default, converted(mean))
    offset = offset if bias is None else call(aten.add.Tensor, offset, converted(bias))
    offset = call(aten.mul.Tensor, offset, scale)
    offset = offset if shift is None else call(aten.add.Tensor, offset, converted(shift))
    weight = call(aten.mul.Tensor, weight, call(aten.view.default, scale, [-1, *[1] * (rank - 1)]))
    return call(aten.convolution.default, x, converted(weight, dtype), converted(offset, dtype), *settings)
