"""Maximum and average pooling, and their gradients."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

import torch

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, const
from torch_autosched.lowering.ir.index import Extent, Index, as_index, largest, within
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, maximum, minimum, not_equal, position, where
from torch_autosched.ops.reductions import is_extreme
from torch_autosched.ops.windows import Indices, Windows

aten = torch.ops.aten
Sizes = Sequence[int] | int


def _flat_position(i: Index, j: Index, width: Extent) -> Expr:
    return position(i * width + j) if isinstance(width, int) else position(i) * position(width.index) + position(j)


@define_op(aten.max_pool2d_with_indices.default)
def max_pool(
    op: OpBuilder,
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> None:
    windows = Windows(2, kernel_size, stride or kernel_size, padding, dilation)
    source, (height, width) = windows.padded(op, x, op.shape[-2:], x.dtype.limits[0], ceil_mode), x.shape[-2:]
    past_the_end = largest(height) * largest(width)

    def tap(*at: Index) -> Expr:
        return source[*at[:-4], *windows.taps(at[-4:-2], at[-2:])]

    def rank_of_tap(*at: Index) -> Expr:
        """PyTorch picks the first maximum, but the last NaN. So NaNs rank below zero, in reverse."""
        i, j = (index - window.padding for index, window in zip(windows.taps(at[-4:-2], at[-2:]), windows.each))
        flat, value = _flat_position(i, j, width), tap(*at)
        rank = where(not_equal(value, value), -1 - flat, flat)
        chosen = where(is_extreme(value, peak[at[:-2]]), rank, past_the_end)
        return guarded(within(i, height) + within(j, width), chosen, past_the_end)

    peak = op.result(tap, over=windows.sizes, reducer="max")
    best = op.stage("rank", op.shape, rank_of_tap, over=windows.sizes, reducer="min", order=x.dimension_order)
    op.result(lambda *at: where(best[at] < 0, -1 - best[at], best[at]), suffix="indices")


@define_op(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(
    op: OpBuilder,
    grad: Operand,
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Operand,
) -> None:
    windows = Windows(2, kernel_size, stride or kernel_size, padding, dilation)
    op.trusted_positions[indices.buffer.name] = largest(x.shape[-2]) * largest(x.shape[-1])

    def term(outer: Indices, window: Indices, offsets: Indices) -> Expr:
        i, j = (n * w.stride + offset - w.padding for n, offset, w in zip(window, offsets, windows.each))
        has_won = equal(indices.anywhere([*outer, *window]), _flat_position(i, j, x.shape[-1]))
        return where(has_won, grad.padded([*outer, *window], 0), 0)

    total = windows.sum_over_windows(op, x.shape[:-2], term)
    op.result(lambda *at: total(at[:-2], at[-2:]))


def _divisor(
    windows: Windows, at: Sequence[Index], x: Operand, count_padding: bool, override: int | None, dtype: DType
) -> Expr:
    """A window's size, less what overhangs the tensor, or its padding if that counts."""
    if override is not None:
        return const(override, dtype)
    lengths = []
    for index, window, size in zip(at, windows.each, x.shape[-2:]):
        start, margin = index * window.stride - window.padding, window.padding * count_padding
        if isinstance(size, int) and start.lo >= -margin and start.hi + window.size <= size + margin:
            lengths.append(const(window.size, dtype))
        else:
            first, end = position(start), position(as_index(size) + margin)
            lengths.append((minimum(first + window.size, end) - maximum(first, -margin)).to(dtype))
    return reduce(mul, lengths)


@define_op(aten.avg_pool2d.default)
def avg_pool(
    op: OpBuilder,
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> None:
    windows = Windows(2, kernel_size, stride or kernel_size, padding, 1)
    source = windows.padded(op, x, op.shape[-2:], 0, ceil_mode)

    def tap(*at: Index) -> Expr:
        return source[*at[:-4], *windows.taps(at[-4:-2], at[-2:])]

    total = op.stage("sum", op.shape, tap, over=windows.sizes, order=op.dimension_order)
    op.result(lambda *at: total[at] / _divisor(windows, at[-2:], x, count_include_pad, divisor_override, total.dtype))


@define_op(aten.avg_pool2d_backward.default)
def avg_pool_backward(
    op: OpBuilder,
    grad: Operand,
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> None:
    windows = Windows(2, kernel_size, stride or kernel_size, padding, 1)

    def share(*at: Index) -> Expr:
        return grad[at] / _divisor(windows, at[-2:], x, count_include_pad, divisor_override, grad.dtype.arithmetic)

    def term(outer: Indices, window: Indices, offsets: Indices) -> Expr:
        is_inside = (guard for offset, size in zip(offsets, windows.sizes) for guard in within(offset, size))
        return guarded(is_inside, shares.padded([*outer, *window], 0), 0)

    shares = op.stage("share", grad.shape, share, order=grad.dimension_order)
    total = windows.sum_over_windows(op, x.shape[:-2], term)
    op.result(lambda *at: total(at[:-2], at[-2:]))
