"""A size that is derived from a symbol, such as `s // 4`, can be 1 in a call, and is then broadcast.

A kernel knows when it is built which sizes are broadcast, so for such calls the symbol is made a constant.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from torch_autosched.graph.nodes import operator_name, shares_memory, tensors_of
from torch_autosched.graph.sizes import Values, expression
from torch_autosched.torch_internals import OpOverload

_WITH_WINDOWS = ("convolution", "avg_pool", "max_pool")  # their results' sizes differ, and they broadcast nothing


class Broadcasts:
    def __init__(self, graph: Graph) -> None:
        self.sizes = {size for node in graph.nodes if _may_broadcast(node) for size in _unmatched_sizes(node)}

    def symbols_to_fix(self, values: Values) -> frozenset[sympy.Symbol]:
        known = (size for size in self.sizes if size.free_symbols <= values.keys())
        return frozenset(symbol for size in known if size.xreplace(values) == 1 for symbol in size.free_symbols)


def _may_broadcast(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or not tensors_of(node):
        return False
    if node.target.namespace != "aten":
        return True
    is_view = any(shares_memory(node, source) for source in node.all_input_nodes)
    is_reduction = torch.Tag.reduction in node.target.tags
    return not (is_view or is_reduction or operator_name(node).startswith(_WITH_WINDOWS))


def _unmatched_sizes(node: Node) -> list[Any]:
    """The arguments' run-time sizes that are not the very size that the result has in their place."""
    result, *arguments = (
        [] if tensor.is_nested else list(map(expression, reversed(tensor.shape)))
        for tensor in (tensors_of(node)[0], *(t for source in node.all_input_nodes for t in tensors_of(source)))
    )
    pairs = (pair for shape in arguments for pair in zip_longest(shape, result))
    return [size for size, other in pairs if isinstance(size, sympy.Expr) and size != other]
