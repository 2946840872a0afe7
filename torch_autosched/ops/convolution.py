"""Convolutions of any rank, transposed or not, and the gradient of their weights."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.windows import Windows

aten = torch.ops.aten
_MOST_OVERLAP = 16  # windows over one result: so many times its memory is needed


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
    if transposed and _skips_zeros(windows):
        _strided_transposed(op, x, weight, bias, windows, groups)
        return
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


def _skips_zeros(windows: Windows) -> bool:
    is_strided, is_dilated = (any(getattr(w, step) > 1 for w in windows.each) for step in ("stride", "dilation"))
    return is_strided and not is_dilated and prod(windows.overlaps) <= _MOST_OVERLAP


def _strided_transposed(
    op: OpBuilder, x: Operand, weight: Operand, bias: Operand | None, windows: Windows, groups: int
) -> None:
    """Each input's window is one row of a plain product, so the zeros between the inputs are never multiplied."""
    rank, inputs, outputs = windows.rank, x.shape[1] // groups, op.shape[1] // groups
    leading = (op.shape[0], groups, outputs)
    order = [0, *range(3 + rank, 3 + 2 * rank), *range(3, 3 + rank), 1, 2] if op.dimension_order[-1] == 1 else None

    def share(n: Index, g: Index, o: Index, *rest: Index) -> Expr:
        taps, at, c = rest[:rank], rest[rank:-1], rest[-1]
        return x[n, g * inputs + c, *at] * weight[g * inputs + c, o, *taps]

    def finished(n: Index, c: Index, *at: Index) -> Expr:
        value = total([n, c // outputs, c % outputs], at)
        return value if bias is None else value + bias[c].to(value.dtype)

    shares = op.stage("", (*leading, *windows.sizes, *x.shape[2:]), share, over=[inputs], order=order)
    total = windows.sum_over_windows(op, leading, lambda outer, at, taps: shares.padded([*outer, *taps, *at], 0))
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
