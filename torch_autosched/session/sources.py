"""A traced graph as one session sees it, before it is compiled for any range of its sizes."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule

from torch_autosched.exports.file import Range
from torch_autosched.graph.broadcasting import Broadcasts
from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.partition.extraction import Weights
from torch_autosched.graph.sizes import Sizes, Symbols, Values, expression
from torch_autosched.torch_internals import OpOverload


class GraphKey(NamedTuple):
    graph: Hashable
    sizes: Any  # the value of each symbol in one call, or a range of them
    settings: Hashable  # that Dynamo does not guard


class Source:
    def __init__(self, module: GraphModule, weights: Weights, is_inference: bool) -> None:
        self.module, self.weights, self.is_inference = module, weights, is_inference
        self.symbols = Symbols(module.graph)
        self._broadcasts = Broadcasts(module.graph) if self.symbols.all else None

    def values(self, call: GraphKey) -> Values:
        return dict(zip(self.symbols.all, call.sizes))

    def symbols_to_fix(self, values: Values) -> frozenset[sympy.Symbol]:
        return self._broadcasts.symbols_to_fix(values) if self._broadcasts else frozenset()

    def sizes(self, values: Values, tops: Values | None = None) -> Sizes:
        return Sizes(values, self.symbols_to_fix(values), tops)

    def conditions(self, sizes: Sizes) -> list[Any]:
        """SymPy's tests for whether that range serves a call."""
        tests = [sympy.Eq(s, top) if s in sizes.fixed else s <= top for s, top in sizes.tops.items()]
        broadcast = self._broadcasts.sizes if self._broadcasts else ()
        return tests + [sympy.Ne(size, 1) for size in broadcast if not size.free_symbols <= sizes.fixed]

    def described(self, values: Values) -> str:
        """The shapes of the inputs that depend on these values."""
        shapes = dict.fromkeys(tuple(map(expression, tensor.shape)) for tensor in self._input_tensors)
        varying = (shape for shape in shapes if not all(isinstance(size, int) for size in shape))
        found = [str([sympy.sympify(size).xreplace(values) for size in shape]) for shape in varying]
        return f"the shapes {', '.join(found)}" if found else f"the sizes {list(values.values())}"

    # Ranges as an exported file holds them

    def range_of(self, sizes: Sizes) -> Range:
        fixed = tuple(position for position, symbol in enumerate(self.symbols.all) if symbol in sizes.fixed)
        return Range(self._hash, tuple(sizes.tops[symbol] for symbol in self.symbols.all), fixed)

    def has(self, stored: Range) -> bool:
        return stored.graph == self._hash and len(stored.tops) == len(self.symbols.all)

    def sizes_of(self, stored: Range, near: Values) -> Sizes:
        tops = dict(zip(self.symbols.all, stored.tops))
        fixed = [symbol for position, symbol in enumerate(tops) if position in stored.fixed]
        is_inside = all(near[symbol] == top if symbol in fixed else near[symbol] <= top for symbol, top in tops.items())
        return Sizes(near if is_inside else tops, fixed, tops)

    @cached_property
    def _hash(self) -> str:
        """Of its operators and its inputs' types and shapes. No pass, and no symbol's name, has a part in it."""
        numbered = {symbol: sympy.Symbol(f"size_{position}") for position, symbol in enumerate(self.symbols.all)}
        inputs = [
            (tensor.dtype, [str(sympy.sympify(expression(size)).xreplace(numbered)) for size in tensor.shape])
            for tensor in self._input_tensors
        ]
        operators = [str(node.target) for node in self.module.graph.nodes if isinstance(node.target, OpOverload)]
        return hashlib.sha256(repr((inputs, operators)).encode()).hexdigest()[:32]

    @property
    def _input_tensors(self) -> list[torch.Tensor]:
        values = map(value_of, self.module.graph.find_nodes(op="placeholder"))
        return [value for value in values if isinstance(value, torch.Tensor) and not value.is_nested]
