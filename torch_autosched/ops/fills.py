"""Tensors of one value. They take at most a layout from their first argument, and never read it."""

from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Number
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.elementwise import element

aten = torch.ops.aten


@define_op(aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def _full_like(op: OpBuilder, _: Operand, value: Operand | Number, **layout_and_type: Any) -> None:
    if layout_and_type.get("pin_memory"):
        raise DefinitionError("pinned memory is PyTorch's to allocate")
    op.result(lambda *at: element(value, op.dtype, at))


@define_op(aten.new_full.default)
def _new_full(op: OpBuilder, x: Operand, size: Any, value: Number, **layout_and_type: Any) -> None:
    _full_like(op, x, value, **layout_and_type)


def _of(value: int) -> Callable[..., None]:
    return lambda op, x, *size, **layout_and_type: _full_like(op, x, value, **layout_and_type)


define_op(aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(_of(0))
define_op(aten.ones_like.default, aten.new_ones.default)(_of(1))
