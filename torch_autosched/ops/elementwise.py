"""Arithmetic, comparisons, selection and conversion, with broadcasting and PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Const, Expr, Number, apply, const
from torch_autosched.lowering.ir.index import Index, Size, largest
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.lowering.runtime.launcher import torch_dtype
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import named, position, where

aten = torch.ops.aten
Formula = Callable[..., Expr]


# These read their numbers through `element`, and so take one that is worked out from run-time sizes.
TAKING_FORMULAS = frozenset(
    overload
    for packet in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div)
    for overload in (packet.Tensor, packet.Scalar)
) | {
    aten.true_divide.Tensor,
    aten.clamp.default,
    aten.clamp_min.default,
    aten.clamp_max.default,
    aten.full_like.default,
}


def element(value: Operand | Number | Size | Expr, dtype: DType, indices: Sequence[Index]) -> Expr:
    """An operand's element, promoted to `dtype`. A Python number keeps the precision of the arithmetic."""
    if isinstance(value, Operand):
        return value.broadcast(indices).to(dtype).to(dtype.arithmetic)
    if isinstance(value, Size):
        return position(value.index).to(dtype.arithmetic)
    if isinstance(value, Expr):
        return value.to(dtype.arithmetic)
    if isinstance(value, complex):
        raise DefinitionError("complex numbers are not supported")
    return const(value, dtype.arithmetic)


def elementwise(*operators: Any, operands: int = 1) -> Callable[[Formula], Formula]:
    """Define operators by a formula over their first `operands` arguments, promoted to the result's type.

    The remaining arguments reach the formula as they are.
    """

    def register(formula: Formula) -> Formula:
        @define_op(*operators)
        def definition(op: OpBuilder, *args: Any, **kwargs: Any) -> None:
            dtype, values, rest = op.dtype, args[:operands], args[operands:]
            op.result(lambda *at: formula(*(element(value, dtype, at) for value in values), *rest, **kwargs))

        return formula

    return register


def _scaled(x: Expr, alpha: Number) -> Expr:
    return x if alpha == 1 else x * alpha


_EXPONENTIAL = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
for _name in ("neg", "abs", "sqrt", "tanh", "erf", "sin", "cos", *_EXPONENTIAL):
    elementwise(getattr(aten, _name).default)(named(_name))
for _name in ("and", "or", "xor"):
    _packet = getattr(aten, f"bitwise_{_name}")
    elementwise(_packet.Tensor, _packet.Scalar, operands=2)(named(_name))
    elementwise(getattr(aten, f"logical_{_name}").default, operands=2)(named(_name))
elementwise(aten.bitwise_not.default, aten.logical_not.default)(named("not"))
elementwise(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor, operands=2)(named("max"))
elementwise(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor, operands=2)(named("min"))
elementwise(aten.add.Tensor, aten.add.Scalar, operands=2)(lambda a, b, alpha=1: a + _scaled(b, alpha))
elementwise(aten.sub.Tensor, aten.sub.Scalar, operands=2)(lambda a, b, alpha=1: a - _scaled(b, alpha))
elementwise(aten.rsub.Tensor, aten.rsub.Scalar, operands=2)(lambda a, b, alpha=1: b - _scaled(a, alpha))
elementwise(aten.addcmul.default, operands=3)(lambda a, b, c, value=1: a + _scaled(b, value) * c)
elementwise(aten.addcdiv.default, operands=3)(lambda a, b, c, value=1: a + _scaled(b, value) / c)
elementwise(aten.reciprocal.default)(lambda x: 1 / x)
elementwise(aten.rsqrt.default)(lambda x: 1 / apply("sqrt", x))
elementwise(aten.floor.default)(lambda x: apply("floor", x) if x.dtype.is_float else x)
elementwise(aten.ceil.default)(lambda x: apply("ceil", x) if x.dtype.is_float else x)
elementwise(aten.round.default)(lambda x: apply("rint", x) if x.dtype.is_float else x)
elementwise(aten.frac.default)(lambda x: x - truncated(x))
elementwise(aten.sign.default, aten.sgn.default)(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, operands=2)(named("pow"))


def scaling(name: str) -> Callable[..., None]:
    def definition(op: OpBuilder, x: Operand | Number, factor: Operand | Number) -> None:
        # PyTorch's CPU kernels do not round a one-element factor to a half type, where it might overflow.
        is_scalar = isinstance(factor, Operand) and set(factor.shape) <= {1} and op.device.type == HOST
        dtype = op.dtype.arithmetic if is_scalar else op.dtype
        op.result(lambda *at: apply(name, element(x, op.dtype, at), element(factor, dtype, at)))

    return definition


define_op(aten.mul.Tensor, aten.mul.Scalar)(scaling("mul"))
define_op(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor)(scaling("div"))


@elementwise(aten.trunc.default)
def truncated(x: Expr) -> Expr:
    return where(x < 0, apply("ceil", x), apply("floor", x)) if x.dtype.is_float else x


@elementwise(aten.round.decimals)
def _round(x: Expr, decimals: int) -> Expr:
    scale = 10.0 ** abs(decimals)
    return apply("rint", x * scale) / scale if decimals >= 0 else apply("rint", x / scale) * scale


@elementwise(aten.lerp.Scalar, aten.lerp.Tensor, operands=3)
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends are exact."""
    if isinstance(weight, Const):
        return start + weight * (end - start) if abs(weight.value) < 0.5 else end - (end - start) * (1 - weight)
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _shift(name: str) -> Formula:
    def formula(x: Expr, count: Expr) -> Expr:
        """Past the type's width every bit has left, which a processor's own shift does not promise."""
        last = x.dtype.bits - 1
        is_within = (count >= 0) & (count <= last)
        shifted = apply(name, x, where(is_within, count, last))
        return shifted if name == "shr" and x.dtype is not DType.uint8 else where(is_within, shifted, 0)

    return formula


for _name, _packets in {
    "shl": (aten.bitwise_left_shift, aten.__lshift__),
    "shr": (aten.bitwise_right_shift, aten.__rshift__),
}.items():
    _overloads = (_packets[0].Tensor, _packets[0].Tensor_Scalar, _packets[1].Tensor, _packets[1].Scalar)
    elementwise(*_overloads, operands=2)(_shift(_name))


@elementwise(aten.pow.Tensor_Scalar)
def _power(x: Expr, exponent: Number) -> Expr:
    """These exponents are special cases in PyTorch too, which shows at -0 and -inf."""
    special: dict[Number, Callable[[], Expr]] = {
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: 1 / apply("sqrt", x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    return special[exponent]() if exponent in special else apply("pow", x, exponent)


@define_op(aten.clamp.default, aten.clamp.Tensor)
def _clamp(op: OpBuilder, x: Operand, min: Any = None, max: Any = None) -> None:
    def body(*at: Index) -> Expr:
        value = element(x, op.dtype, at)
        for name, limit in (("max", min), ("min", max)):
            value = value if limit is None else apply(name, value, element(limit, op.dtype, at))
        return value

    op.result(body)


@define_op(aten.hardtanh.default)
def _hardtanh(op: OpBuilder, x: Operand, min_val: Number = -1, max_val: Number = 1) -> None:
    _clamp(op, x, min_val, max_val)


def _comparison(name: str, swap: bool) -> Callable[..., None]:
    def definition(op: OpBuilder, a: Operand, b: Operand | Number) -> None:
        stand_ins: list[Any] = [
            torch.empty([1] * len(v.shape), dtype=torch_dtype(v.dtype), device="meta") if isinstance(v, Operand) else v
            for v in (a, largest(b) if isinstance(b, Size) else b)
        ]
        dtype = DType.of(torch.result_type(*stand_ins))
        op.result(lambda *at: apply(name, *(element(v, dtype, at).to(dtype) for v in ((b, a) if swap else (a, b)))))

    return definition


for _name, _test in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    define_op(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_comparison(_test, swap=_name != _test))


@define_op(aten.isnan.default)
def _isnan(op: OpBuilder, x: Operand) -> None:
    op.result(lambda *at: apply("ne", x[at], x[at]))


@define_op(aten.where.self)
def _where(op: OpBuilder, test: Operand, a: Operand | Number, b: Operand | Number) -> None:
    op.result(lambda *at: where(element(test, DType.bool, at), element(a, op.dtype, at), element(b, op.dtype, at)))


@define_op(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(op: OpBuilder, x: Operand, mask: Operand, value: Operand | Number) -> None:
    _where(op, mask, value, x)


@define_op(aten.copy.default)
def _overwrite(op: OpBuilder, _: Operand, source: Operand, non_blocking: bool = False) -> None:
    op.result(lambda *at: source.broadcast(at))


@define_op(aten.clone.default, aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _copy(op: OpBuilder, x: Operand, *new_type: Any, **layout_and_type: Any) -> None:
    if layout_and_type.get("pin_memory"):
        raise DefinitionError("pinned memory is PyTorch's to allocate")
    op.result(lambda *at: x[at])
