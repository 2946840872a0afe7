"""A program's results in float64, each with a bound on how far a correct kernel may be from it.

The bound is carried through the program beside the values. It allows every rounding that the program's
types allow, and any order of summation, so it depends on no schedule and on no other implementation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Const, Expr, Gather, IndexValue, Load, Op, factors, nodes
from torch_autosched.lowering.ir.index import Div, Index, Scaled, Var
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.launcher import torch_dtype

_FUNCTION_ROUNDINGS = 8  # four units in the last place
_TF32_ERROR = 2.0**-10  # tensor cores truncate
_MONOTONIC: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in ("exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "floor", "ceil")
}
_EXACT: dict[str, Callable[..., Tensor]] = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "neg": torch.neg, "abs": torch.abs,
    "max": torch.maximum, "maxnum": torch.maximum, "min": torch.minimum,
    "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.bitwise_not,
    "quotient": partial(torch.div, rounding_mode="trunc"),
    "eq": torch.eq, "ne": torch.ne, "lt": torch.lt, "le": torch.le,
}  # fmt: skip


class Bounded(NamedTuple):
    """A float `value` is held as float64. `error` is infinite where nothing can be said."""

    value: Tensor
    error: Tensor


def evaluate(program: Program, inputs: Sequence[Tensor]) -> list[Bounded]:
    known = {buffer: _exact(_held(tensor)) for buffer, tensor in zip(program.inputs, inputs)}
    for compute in program.computes:
        evaluator = _Evaluator(compute, known, inputs[0].device)
        result = evaluator.reduce(program.precision) if compute.reducer else evaluator.value(compute.body)
        result = _cast(result, compute.body.dtype, compute.output.dtype)
        known[compute.output] = Bounded(*(part.expand(compute.output.shape) for part in result))
    return [known[buffer] for buffer in program.outputs]


class _Evaluator:
    """Tensors have one dimension for each axis of the computation, of size 1 where they do not vary."""

    def __init__(self, compute: Compute, known: Mapping[Buffer, Bounded], device: torch.device) -> None:
        self._compute = compute
        self._known = known
        self._device = device
        self._rank = len(compute.all_axes)

    def _index(self, index: Index) -> Tensor:
        total = torch.full([1] * self._rank, index.constant, device=self._device)
        for atom, coefficient in index.terms:
            if isinstance(atom, Var):
                shape = [axis.extent if axis is atom else 1 for axis in self._compute.all_axes]
                term = torch.arange(atom.extent, device=self._device).view(shape)
            else:
                assert not isinstance(atom, Scaled)
                operand = self._index(atom.operand)
                term = operand // atom.divisor if isinstance(atom, Div) else operand % atom.divisor
            total = total + term * coefficient
        return total

    def _element(self, load: Load) -> tuple[Tensor, ...]:
        return tuple(self._index(index).clamp(0, size - 1) for index, size in zip(load.indices, load.buffer.shape))

    def value(self, expr: Expr) -> Bounded:
        values: dict[Expr, Bounded] = {}
        for node in nodes(expr):
            if isinstance(node, Gather):
                indices = dict(enumerate(self._element(node.table)))
                indices |= {dim: values[position].value.long() for dim, position in zip(node.dims, node.args)}
                values[node] = _exact(self._known[node.table.buffer].value[tuple(indices.values())])
            elif isinstance(node, Load):
                value, error = self._known[node.buffer]
                at = self._element(node) or (None,) * self._rank
                values[node] = Bounded(value[at], error.expand(value.shape)[at]) if error.any() else _exact(value[at])
            elif isinstance(node, IndexValue):
                values[node] = _exact(self._index(node.index).to(torch_dtype(node.dtype)))
            elif isinstance(node, Const):
                constant = torch.full([1] * self._rank, node.value, dtype=torch_dtype(node.dtype), device=self._device)
                values[node] = _exact(_held(constant))
            else:
                assert isinstance(node, Op)
                values[node] = _apply(node, [values[arg] for arg in node.args])
        return values[expr]

    def reduce(self, precision: str) -> Bounded:
        compute, dtype = self._compute, self._compute.body.dtype
        if compute.reducer != "add":
            value, error = self.value(compute.body)
            extremum = torch.amin if compute.reducer == "min" else torch.amax
            return Bounded(self._fold(extremum, value), self._fold(torch.amax, error))
        if not dtype.is_float:
            value, error = self.value(compute.body)
            return Bounded(self._fold(torch.sum, value).to(value.dtype), self._fold(torch.sum, error))

        one = _exact(torch.ones([1] * self._rank, dtype=torch.float64, device=self._device))
        a, b = map(self.value, pair) if (pair := factors(compute.body)) else (self.value(compute.body), one)
        total, magnitude = self._contract(a.value, b.value), self._contract(a.value.abs(), b.value.abs())
        inherited = torch.zeros_like(total)
        for x, y in ((a.error, b.value.abs() + b.error), (b.error, a.value.abs())):
            inherited = inherited + self._contract(x, y) if x.any() else inherited
        # Each of n terms is rounded at most n times. Tensor cores may truncate, which doubles each error.
        length = prod(axis.extent for axis in compute.reduce_axes)
        relative = 2 * (length + 1) * _roundoff(dtype) + (3 * _TF32_ERROR if pair and precision == "tf32" else 0)
        rounding = relative * (magnitude + inherited) + length * _tiny(dtype)
        if all(bool(((x.value == x.value.round()) & (x.value.abs() <= 1024) & (x.error == 0)).all()) for x in (a, b)):
            rounding = rounding.masked_fill(magnitude * _roundoff(dtype) < 1, 0)  # small integers add exactly
        return _settled(total, inherited + rounding, dtype)

    def _fold(self, function: Callable[..., Tensor], terms: Tensor) -> Tensor:
        spatial = len(self._compute.axes)
        terms = terms.expand(*terms.shape[:spatial], *(axis.extent for axis in self._compute.reduce_axes))
        return function(terms, dim=list(range(spatial, self._rank))) if self._rank > spatial else terms

    def _contract(self, a: Tensor, b: Tensor) -> Tensor:
        """The sum of `a * b` over the reduce axes, without forming the product."""
        spatial, labels = len(self._compute.axes), list(range(self._rank))
        extents = [axis.extent for axis in self._compute.reduce_axes]
        a, b = (x.expand([*x.shape[:spatial], *extents]) for x in (a, b))
        return torch.einsum(a, labels, b, labels, labels[:spatial])


def _held(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _exact(value: Tensor) -> Bounded:
    return Bounded(value, torch.zeros([1] * value.dim(), dtype=torch.float64, device=value.device))


def _roundoff(dtype: DType) -> float:
    """For float64, the reference's own rounding counts too."""
    return torch.finfo(torch_dtype(dtype)).eps * (1 if dtype is DType.float64 else 0.5)


def _tiny(dtype: DType) -> float:
    """What flushing a denormal to zero may lose."""
    return torch.finfo(torch_dtype(dtype)).tiny


def _settled(value: Tensor, error: Tensor, dtype: DType) -> Bounded:
    """Overflow as `dtype` does. An infinity or NaN is exact, unless what led to it was in doubt."""
    largest = torch.finfo(torch_dtype(dtype)).max
    error = error.masked_fill(~value.isfinite(), 0).nan_to_num(torch.inf, torch.inf)
    overflows, may_overflow = value.abs() - error > largest * 1.001, value.abs() + error > largest
    error = error.masked_fill(may_overflow & value.isfinite(), torch.inf).masked_fill(overflows, 0)
    return Bounded(torch.where(overflows, value * torch.inf, value), error)


def _spread(function: Callable[..., Tensor], operands: Sequence[Bounded]) -> Bounded:
    """A function that is monotonic in each operand moves furthest at the corners of their errors."""
    value = function(*(operand.value for operand in operands))
    corners: list[list[Tensor]] = [[]]
    for x, error in operands:
        ends = [x - error, x + error] if error.any() else [x]
        corners = [[*corner, end] for corner in corners for end in ends]
    spread = torch.zeros_like(value, dtype=torch.float64)
    for moved in (function(*corner) for corner in corners if len(corners) > 1):
        same = (moved == value) | (moved.isnan() & value.isnan())
        distance = (moved.double() - value.double()).abs().nan_to_num(torch.inf, torch.inf)
        spread = torch.maximum(spread, distance.masked_fill(same, 0))
    return Bounded(value, spread)


def _cast(x: Bounded, source: DType, target: DType) -> Bounded:
    if source is target or (source.is_float and target.is_float and target.bits > source.bits):
        return x
    if not source.is_float or target is DType.bool:
        doubt = x.error if not source.is_float else (x.error >= x.value.abs()) & (x.error > 0)
        return Bounded(_held(x.value.to(torch_dtype(target))), doubt.double())
    return _spread(lambda value: _held((value.float() if target.is_half else value).to(torch_dtype(target))), [x])


def _apply(node: Op, operands: Sequence[Bounded]) -> Bounded:
    name, dtype = node.name, node.args[-1].dtype
    if name == "cast":
        value, error = _cast(operands[0], dtype, node.dtype)
        if node.dtype.is_half and isinstance(node.args[0], Load) and dtype is DType.float32:
            # A rolling update rounds a multiple of a stored value, and scales it back later.
            error = error + (2 * _roundoff(node.dtype) * value.abs()).nan_to_num(0, 0) * (operands[0].error > 0)
        return Bounded(value, error)
    if name == "where":
        test, a, b = operands
        either = (a.value.double() - b.value.double()).abs().nan_to_num(torch.inf, torch.inf) + a.error + b.error
        chosen = torch.where(test.value, a.error, b.error)
        return Bounded(torch.where(test.value, a.value, b.value), torch.where(test.error > 0, either, chosen))

    a, b = operands[0], operands[-1]
    if name in ("neg", "abs", "max", "maxnum", "min"):
        return Bounded(_EXACT[name](*(x.value for x in operands)), torch.maximum(a.error, b.error))
    if node.dtype is DType.bool or not dtype.is_float:
        value, doubt = _EXACT[name](*(x.value for x in operands)), a.error + b.error
        if name in ("add", "sub") and dtype is DType.int64:  # such as a position among near ties
            return Bounded(value, doubt)
        is_close = (a.value - b.value).abs() <= doubt if dtype.is_float else torch.ones_like(value, dtype=torch.bool)
        worst = 1.0 if node.dtype is DType.bool else torch.inf
        return Bounded(value, torch.zeros_like(value, dtype=torch.float64).masked_fill(is_close & (doubt > 0), worst))

    roundings: Tensor | int = 1
    if name in ("add", "sub"):
        value, error = _EXACT[name](a.value, b.value), a.error + b.error
    elif name in ("sin", "cos"):
        value, error, roundings = getattr(torch, name)(a.value), a.error, _FUNCTION_ROUNDINGS
    else:
        value, error = _spread(_MONOTONIC.get(name) or getattr(torch, name), operands)
        if name in ("div", "pow"):  # not monotonic across zero
            pole = b if name == "div" else a
            error = error.masked_fill((pole.error >= pole.value.abs()) & (pole.error > 0), torch.inf)
        if name not in ("mul", "div", "sqrt", "floor", "ceil"):
            # A GPU computes exp as exp2(x * log2(e)), so the rounding of that product grows with x.
            roundings = _FUNCTION_ROUNDINGS + (2 * a.value.abs().clamp(max=1000) if name == "exp" else 0)
    rounding = roundings * _roundoff(dtype) * (value.abs() + error) + _tiny(dtype)
    if name in ("add", "sub", "mul", "floor", "ceil"):  # these leave alone a result that their type can hold
        rounding = rounding.masked_fill((error == 0) & (value == value.round()) & (value.abs() < 1 << 24), 0)
    settled = _settled(value, error + rounding, dtype)
    return Bounded(settled.value, settled.error.masked_fill(error.isinf(), torch.inf))
