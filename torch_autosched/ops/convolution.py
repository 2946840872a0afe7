"""Convolutions of any rank, transposed or not, and the gradient of their weights."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.windows import Windows

aten = torch.ops.aten


@define_op(aten.convolution.default)
def convolution(
    op: OpBuilder,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    batch, channels, *sizes = op.shape
    rank, inputs, outputs = len(sizes), x.shape[1] // groups, channels // groups
    windows = Windows(rank, weight.shape[2:], stride, padding, dilation)
    source = windows.spread(op, x, sizes, 0) if transposed else windows.padded(op, x, sizes, 0)

    # The group is an axis of its own, so that within one the two factors are plainly reused.
    def term(n: Index, g: Index, o: Index, *rest: Index) -> Expr:
        at, c, taps = rest[:rank], rest[rank], rest[rank + 1 :]
        if transposed:
            return source[n, g * inputs + c, *windows.sources(at, taps)] * weight[g * inputs + c, o, *taps]
        return source[n, g * inputs + c, *windows.taps(at, taps)] * weight[g * outputs + o, c, *taps]

    channels_last = op.dimension_order[-1] == 1
    order = [0, *range(3, rank + 3), 1, 2] if channels_last else None
    total = op.stage("", (batch, groups, outputs, *sizes), term, over=(inputs, *windows.sizes), order=order)

    def finished(n: Index, c: Index, *at: Index) -> Expr:
        value = total[n, c // outputs, c % outputs, *at]
        return value if bias is None else value + bias[c].to(value.dtype)

    op.result(finished, suffix="bias")


@define_op(aten.convolution_backward.default)
def weight_gradient(
    op: OpBuilder,
    grad: Operand,
    x: Operand,
    weight: Operand,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> None:
    if list(output_mask) != [False, True, False]:
        raise DefinitionError("only the weights' gradient is defined; the others are decomposed")
    dense, windowed = (x, grad) if transposed else (grad, x)
    batch, channels, *counts = dense.shape
    rank, outputs, inputs = len(counts), channels // groups, weight.shape[1]
    windows = Windows(rank, weight.shape[2:], stride, padding, dilation)
    source = windows.padded(op, windowed, counts, 0)

    def term(g: Index, o: Index, c: Index, *rest: Index) -> Expr:
        taps, n, at = rest[:rank], rest[rank], rest[rank + 1 :]
        return dense[n, g * outputs + o, *at] * source[n, g * inputs + c, *windows.taps(at, taps)]

    total = op.stage("", (groups, outputs, inputs, *windows.sizes), term, over=(batch, *counts))
    op.result(lambda o, *at: total[o // outputs, o % outputs, *at], suffix="weight")
