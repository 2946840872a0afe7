"""Quotients that are rounded to whole numbers, and what they leave."""

from __future__ import annotations

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Const, Expr, Number, apply
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.elementwise import element, scaling, truncated
from torch_autosched.ops.functions import equal, floor, not_equal, where

aten = torch.ops.aten


def _towards_zero(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, and the remainder, which takes the sign of `a`."""
    if a.dtype.is_float:
        return truncated(a / b), apply("fmod", a, b)
    if isinstance(b, Const) and not b.value:
        raise DefinitionError("it is defined for divisors other than zero")
    by_minus_one = equal(b, -1) & (b < 0)  # the processor traps on the smallest integer over -1
    quotient = where(by_minus_one, -a, apply("quotient", a, where(by_minus_one | equal(b, 0), 1, b)))
    return quotient, a - quotient * b


def floored(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, rounded down, and the remainder, which takes the sign of `b`."""
    quotient, rest = _towards_zero(a, b)
    overshot = not_equal(rest, 0) & apply("xor", rest < 0, b < 0)
    remainder = where(overshot, rest + b, rest)
    if not a.dtype.is_float:
        return where(overshot, quotient - 1, quotient), remainder
    # `floor(a / b)` would be one too large wherever the division rounds up to a whole number.
    nearly_whole = (a - rest) / b - overshot.to(a.dtype)
    whole = floor(nearly_whole) + (nearly_whole - floor(nearly_whole) > 0.5).to(a.dtype)
    return where(equal(b, 0), a / b, where(equal(nearly_whole, 0), a / b * 0, whole)), remainder


@define_op(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(op: OpBuilder, a: Operand | Number, b: Operand | Number) -> None:
    op.result(lambda *at: floored(*(_rounded(op, element(x, op.dtype, at)) for x in (a, b)))[1])


@define_op(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(op: OpBuilder, a: Operand, b: Operand | Number) -> None:
    op.result(lambda *at: _towards_zero(*(_rounded(op, element(x, op.dtype, at)) for x in (a, b)))[1])


def _rounded(op: OpBuilder, operand: Expr) -> Expr:
    """Unlike most operators, these round a Python number to a half type."""
    return operand.to(op.dtype).to(op.dtype.arithmetic)


@define_op(aten.floor_divide.default)
def _floor_divide(op: OpBuilder, a: Operand, b: Operand | Number) -> None:
    _divide(op, a, b, rounding_mode="floor")


@define_op(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(op: OpBuilder, a: Operand | Number, b: Operand | Number, rounding_mode: str | None) -> None:
    if rounding_mode is None:
        scaling("div")(op, a, b)
        return
    if op.dtype.is_half:
        raise DefinitionError("in a half type PyTorch rounds some of its steps, and which depends on the processor")
    if op.dtype.is_float and rounding_mode == "trunc" and op.device.type != HOST and not isinstance(b, Operand):
        op.result(lambda *at: truncated(element(a, op.dtype, at) * (1 / element(b, op.dtype, at))))  # as on a GPU
        return
    rounded = floored if rounding_mode == "floor" else _towards_zero
    op.result(lambda *at: rounded(element(a, op.dtype, at), element(b, op.dtype, at))[0])
