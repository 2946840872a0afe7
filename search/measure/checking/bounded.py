"""Arithmetic in float64 that carries, beside each value, how far a correct kernel may be from it.

The bound allows every rounding that the program's types allow, and any order of summation that adds up a long sum in
blocks, as PyTorch does. So it depends on no schedule and on no other implementation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torch_autosched.lowering.ir.approximation import APPROXIMATED
from torch_autosched.lowering.ir.contraction import as_contraction, reuses_a_factor
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import TO_WHOLE_NUMBERS, Load, Op, nodes
from torch_autosched.lowering.ir.program import FLOAT8_PRECISIONS, Compute
from torch_autosched.lowering.runtime.launcher import torch_dtype

_FUNCTION_ROUNDINGS = 8  # four units in the last place
_APPROXIMATE_ROUNDINGS = 4  # two such units, as PTX promises of its fast division
_SUM_ROUNDINGS, _PRODUCT_ROUNDINGS, _NARROW_PRODUCT_ROUNDINGS = 1 << 8, 1 << 12, 1 << 16
_TF32_ERROR = 2.0**-10  # tensor cores truncate
_LARGEST_E4M3 = 448
_FLOAT8_STEP, _FLOAT8_STEP_ERROR = 32, 2.0**-12  # tensor cores add so many terms at once, and keep some 13 bits
_MONOTONIC: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sqrt", "floor", "ceil")
} | {"rint": torch.round}
_EXACT: dict[str, Callable[..., Tensor]] = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "neg": torch.neg, "abs": torch.abs,
    "max": torch.maximum, "maxnum": torch.maximum, "min": torch.minimum,
    "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.bitwise_not,
    "quotient": partial(torch.div, rounding_mode="trunc"), "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "eq": torch.eq, "ne": torch.ne, "lt": torch.lt, "le": torch.le,
}  # fmt: skip


class Bounded(NamedTuple):
    """A float `value` is held as float64. `error` is infinite where nothing can be said."""

    value: Tensor
    error: Tensor


class PartialSum(NamedTuple):
    """Some of the products in a sum. The bound can be given only once all of them are in."""

    total: Tensor
    magnitude: Tensor  # the sum of their absolute values
    inherited: Tensor  # what the factors' own errors may add up to
    is_of_small_integers: bool

    @staticmethod
    def of(a: Bounded, b: Bounded, contract: Callable[[Tensor, Tensor], Tensor]) -> PartialSum:
        """`contract` sums the product of two tensors over the terms."""
        total, magnitude = contract(a.value, b.value), contract(a.value.abs(), b.value.abs())
        inherited = torch.zeros_like(total)
        if a.error.any():
            inherited = inherited + contract(a.error, b.value.abs() + b.error)
        if b.error.any():
            inherited = inherited + contract(b.error, a.value.abs())
        return PartialSum(total, magnitude, inherited, _is_small_integers(a) and _is_small_integers(b))

    def bounded(self, length: int, roundings: int, dtype: DType, precision: str) -> Bounded:
        """For `length` terms, each rounded so many times. Tensor cores may truncate, which doubles each error."""
        if not dtype.is_float:  # of bytes, which float64 adds exactly
            return Bounded(self.total.long().to(torch_dtype(dtype)), self.inherited.nan_to_num(torch.inf, torch.inf))
        relative = 2 * (roundings + 1) * _roundoff(dtype) + (0 if precision == "ieee" else 3 * _TF32_ERROR)
        if precision == "fast_float8":
            relative += length / _FLOAT8_STEP * _FLOAT8_STEP_ERROR
        rounding = relative * (self.magnitude + self.inherited) + length * _tiny(dtype)
        if self.is_of_small_integers and precision not in FLOAT8_PRECISIONS:  # they add exactly
            rounding = rounding.masked_fill(self.magnitude * _roundoff(dtype) < 1, 0)
        return _settled(self.total, self.inherited + rounding, dtype)


def roundings_per_term(compute: Compute, precision: str) -> int:
    """What a sum is allowed: one for each term, but past a limit no more, since adding in blocks takes no more."""
    length = prod(axis.extent for axis in compute.reduce_axes)
    if not (reuses_a_factor(compute) or as_contraction(compute)):
        return min(length, _SUM_ROUNDINGS)
    is_narrow = precision == "tf32" or any(node.dtype.only_stores for node in nodes(compute.body))
    return min(length, _NARROW_PRODUCT_ROUNDINGS if is_narrow else _PRODUCT_ROUNDINGS)


def _is_small_integers(x: Bounded) -> bool:
    return bool(((x.value == x.value.round()) & (x.value.abs() <= 1024) & (x.error == 0)).all())


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def exact(value: Tensor) -> Bounded:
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


def cast(x: Bounded, source: DType, target: DType) -> Bounded:
    if source is target or (source.is_float and target.is_float and target.bits > source.bits):
        return x
    if not source.is_float and target.is_float8:
        return cast(Bounded(x.value.double(), x.error), DType.float32, target)
    if not source.is_float or target is DType.bool:
        doubt = x.error if not source.is_float else (x.error >= x.value.abs()) & (x.error > 0)
        return Bounded(widened(x.value.to(torch_dtype(target))), doubt.double())
    return _spread(partial(_rounded_to, target), [x])


def _rounded_to(dtype: DType, value: Tensor) -> Tensor:
    if dtype is DType.float8_e4m3fn:  # not every release of PyTorch saturates
        value = value.clamp(-_LARGEST_E4M3, _LARGEST_E4M3)
    return widened((value.float() if dtype.only_stores else value).to(torch_dtype(dtype)))


def apply(node: Op, operands: Sequence[Bounded], approximates: bool = False) -> Bounded:
    """If it `approximates`, the result is on its way to a half type, and a fast division will do."""
    name, dtype = node.name, node.args[-1].dtype
    if name == "cast":
        value, error = cast(operands[0], dtype, node.dtype)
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
        if name in ("add", "sub", "mul") and doubt.any():
            return Bounded(value, _integer_error(name, a, b, dtype))
        is_close = (a.value - b.value).abs() <= doubt if dtype.is_float else torch.ones_like(value, dtype=torch.bool)
        worst = 1.0 if node.dtype is DType.bool else torch.inf
        return Bounded(value, torch.zeros_like(value, dtype=torch.float64).masked_fill(is_close & (doubt > 0), worst))

    if name == "fmod":
        return _remainder(a, b)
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
        if approximates and name in APPROXIMATED:
            roundings = _APPROXIMATE_ROUNDINGS
        elif name not in ("mul", "div", "sqrt", *TO_WHOLE_NUMBERS):
            # A GPU computes exp as exp2(x * log2(e)), so the rounding of that product grows with x.
            roundings = _FUNCTION_ROUNDINGS + (2 * a.value.abs().clamp(max=1000) if name == "exp" else 0)
    rounding = roundings * _roundoff(dtype) * (value.abs() + error) + _tiny(dtype)
    if name in ("add", "sub", "mul", *TO_WHOLE_NUMBERS):  # these leave alone a result that their type can hold
        rounding = rounding.masked_fill((error == 0) & (value == value.round()) & (value.abs() < 1 << 24), 0)
    settled = _settled(value, error + rounding, dtype)
    return Bounded(settled.value, settled.error.masked_fill(error.isinf(), torch.inf))


def _integer_error(name: str, a: Bounded, b: Bounded, dtype: DType) -> Tensor:
    """A tie in rounding leaves an integer one off, and it stays near unless it may wrap around."""
    value, error = _spread(_EXACT[name], [Bounded(x.value.double(), x.error) for x in (a, b)])
    low, high = dtype.limits
    return error.masked_fill((error > 0) & ((value - error < low) | (value + error > high)), torch.inf)


def _remainder(a: Bounded, b: Bounded) -> Bounded:
    """It rounds nothing, but jumps wherever the quotient is a whole number."""
    value = torch.fmod(a.value, b.value)
    error = a.error + ((a.value / b.value).abs() * b.error).nan_to_num(0, torch.inf)
    to_the_next_jump = torch.minimum(value.abs(), b.value.abs() - b.error - value.abs())
    return Bounded(value, error.masked_fill((error > 0) & ~(error < to_the_next_jump), torch.inf))


def after_roundings(value: Tensor, inherited: Tensor, magnitude: Tensor, count: Tensor, dtype: DType) -> Bounded:
    """Of terms that were combined by `count` operations, none of whose results exceeded `magnitude`."""
    if not dtype.is_float:
        return Bounded(value, inherited.masked_fill(inherited > 0, torch.inf))
    rounding = 2 * count * (_roundoff(dtype) * (magnitude + inherited) + _tiny(dtype))
    return _settled(value, inherited + rounding, dtype)
