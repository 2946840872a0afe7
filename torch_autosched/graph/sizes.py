"""A graph's run-time sizes. One set of kernels serves a range: each symbol from 1 up to its top."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import is_nested_int

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import ALIGNMENT, Buffer
from torch_autosched.lowering.ir.index import Extent, Size, next_power_of_two
from torch_autosched.torch_internals import as_python

_SMALLEST_RANGE = 8
Number = int | torch.SymInt
Values = Mapping[sympy.Symbol, int]


def expression(number: Number) -> Any:
    """An int, or a SymPy expression. Unlike a `SymInt`, it can be compared without adding a guard."""
    found = number.node.expr if isinstance(number, torch.SymInt) else number
    return found if getattr(found, "free_symbols", None) else int(found)


def hint(number: Number) -> int:
    """Its value in the call that was traced, without adding a guard."""
    return number if isinstance(number, int) else int(number.node.hint or 0)


class Symbols:
    """Where a graph's inputs give the value of each of its symbols."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._places: dict[sympy.Symbol, tuple[int, str | None, int]] = {}
        for position, value in enumerate(node.meta.get("val") for node in graph.find_nodes(op="placeholder")):
            if isinstance(value, torch.SymInt):
                self._note(value, (position, None, 0))
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
                for method in ("size", "stride"):
                    for dim, number in enumerate(getattr(value, method)()):
                        self._note(number, (position, method, dim))

    def _note(self, number: Number, place: tuple[int, str | None, int]) -> None:
        if isinstance(number, torch.SymInt) and is_nested_int(number):  # a jagged tensor's ragged size is no number
            return
        symbol = expression(number)
        if isinstance(symbol, sympy.Symbol) and symbol.name.startswith("s"):  # the others depend on data
            self._places.setdefault(symbol, place)

    @property
    def all(self) -> list[sympy.Symbol]:
        return list(self._places)

    def read(self, args: Sequence[Any]) -> dict[sympy.Symbol, int]:
        places = self._places.items()
        return {s: args[n] if method is None else getattr(args[n], method)(dim) for s, (n, method, dim) in places}

    def element_counts(self, values: Values) -> set[int]:
        """Of the graph's tensors whose sizes vary, in a call with these values."""
        return set(self._element_counts(*(values[symbol] for symbol in self._places)))

    @cached_property
    def _element_counts(self) -> Callable[..., tuple[int, ...]]:
        tensors = (node.meta.get("val") for node in self._graph.nodes)
        counts = {expression(tensor.numel()) for tensor in tensors if isinstance(tensor, torch.Tensor)}
        return evaluator(self.all, [n for n in counts if not isinstance(n, int) and n.free_symbols <= set(self.all)])


class Sizes:
    """A range around one call's `values`, by default up to the next powers of two.

    The `fixed` symbols have their values alone, as constants do.
    """

    def __init__(
        self, values: Values | None = None, fixed: Collection[sympy.Symbol] = (), tops: Values | None = None
    ) -> None:
        self.values, self.fixed = dict(values or {}), frozenset(fixed)
        tops = tops or {symbol: top_of_range(n) for symbol, n in self.values.items()}
        self.tops = {symbol: n if symbol in fixed else tops[symbol] for symbol, n in self.values.items()}
        self._evaluated: dict[Any, int] = {}

    @property
    def key(self) -> Hashable:
        """Equal for the calls of one graph that the same kernels serve."""
        return self.fixed, tuple(self.tops.values())

    @property
    def volume(self) -> int:
        return math.prod(self.tops.values())

    def covers(self, values: Values, to_fix: Collection[sympy.Symbol]) -> bool:
        """Whether its kernels serve a call with these values, for which some symbols must be constants."""
        is_inside = (values[s] == top if s in self.fixed else values[s] <= top for s, top in self.tops.items())
        return self.fixed.issuperset(to_fix) and all(is_inside)

    def knows(self, tensor: torch.Tensor) -> bool:
        numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else None
        return numbers is not None and all(map(self.can_evaluate, numbers))

    def can_evaluate(self, number: Number) -> bool:
        return isinstance(found := expression(number), int) or found.free_symbols <= self.tops.keys()

    def is_extent(self, value: object) -> bool:
        """Whether it is a number that a kernel can take as it takes a size."""
        if not isinstance(value, torch.SymInt) or not self.can_evaluate(value):
            return False
        return (found := self.varying(value)) is None or 0 < self.example(found) <= self.largest(value)

    def is_formula(self, value: object) -> bool:
        """Whether it is some other number that follows from the sizes."""
        return isinstance(value, torch.SymInt | torch.SymFloat) and value.node.expr.free_symbols <= self.tops.keys()

    def varying(self, number: Number) -> Any:
        """The expression of a number that is not the same throughout the range, else None."""
        return None if isinstance(found := expression(number), int) or found.free_symbols <= self.fixed else found

    def largest(self, number: Number) -> int:
        if not isinstance(found := expression(number), int) and found not in self._evaluated:
            self._evaluated[found] = int(found.subs(self.tops))
        return found if isinstance(found, int) else self._evaluated[found]

    def example(self, found: Any) -> int:
        return int(found.subs(self.values))

    def numel(self, tensor: torch.Tensor) -> int:
        return self.largest(tensor.numel())


def top_of_range(value: int) -> int:
    return max(_SMALLEST_RANGE, next_power_of_two(value))


class Parameters:
    """One task's run-time sizes: a `Size` for each distinct expression in its shapes and strides."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.by_expression: dict[Any, Size] = {}

    def extent(self, number: Number) -> Extent:
        if (found := self._sizes.varying(number)) is None:
            return self._sizes.largest(number)
        return self._size(found, self._sizes.largest(number))

    def of_symbol(self, symbol: sympy.Symbol) -> Extent:
        top = self._sizes.tops[symbol]
        return top if symbol in self._sizes.fixed else self._size(symbol, top)

    def _size(self, found: Any, most: int) -> Size:
        content = found.as_content_primitive()[0]  # 16 for 16 * s + 32
        multiple = math.gcd(int(content), ALIGNMENT) if content.is_integer and found.is_polynomial() else 1
        size = Size(f"size_{len(self.by_expression)}", most + 1, multiple)
        return self.by_expression.setdefault(found, size)

    def buffer(self, name: str, tensor: torch.Tensor, keep_strides: bool = False) -> Buffer:
        """Unless they are kept, strides that move nowhere are 0, so that equal layouts make equal tasks."""
        shape = [self.extent(size) for size in tensor.shape]
        strides = [self.extent(step) if keep_strides or size != 1 else 0 for size, step in zip(shape, tensor.stride())]
        offset = expression(tensor.storage_offset())
        aligned = isinstance(offset, int) and offset * tensor.element_size() % ALIGNMENT == 0
        return Buffer.of(name, shape, strides, DType.of(tensor.dtype), aligned)


def evaluator(symbols: Sequence[sympy.Symbol], expressions: Sequence[Any]) -> Callable[..., tuple[int, ...]]:
    """A function from the symbols' values to the expressions'."""
    results = "".join(f"{as_python(found)}, " for found in expressions)
    return eval(f"lambda {', '.join(map(str, symbols))}: ({results})", {"math": math, "torch": torch})
