"""Maximum and average pooling, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from math import prod
from operator import mul

import torch

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, const, contiguous_strides
from torch_autosched.lowering.ir.index import Extent, Index, as_index, largest, weighted_sum, within
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import equal, maximum, minimum, not_equal, position, where
from torch_autosched.ops.reductions import is_extreme
from torch_autosched.ops.windows import Indices, Windows

aten = torch.ops.aten
Sizes = Sequence[int] | int


def _of_each_rank(name: str) -> Callable[[Callable[..., None]], None]:
    """Registers a definition whose first argument is the number of pooled dimensions."""

    def register(definition: Callable[..., None]) -> None:
        for rank in (2, 3):
            define_op(getattr(aten, name.format(rank)).default)(wraps(definition)(partial(definition, rank)))

    return register


def _flat_position(at: Indices, sizes: Sequence[Extent]) -> Expr:
    if all(isinstance(size, int) for size in sizes[1:]):
        return position(weighted_sum(tuple(zip(at, contiguous_strides(tuple(map(largest, sizes)))))))
    flat = position(at[0])
    for index, size in zip(at[1:], sizes[1:]):
        flat = flat * position(as_index(size)) + position(index)
    return flat


def rank_of_tap(value: Expr, peak: Expr, flat: Expr, past_the_end: int) -> Expr:
    """The least wins. PyTorch picks the first maximum, but the last NaN. So NaNs rank below zero, in reverse."""
    return where(is_extreme(value, peak), where(not_equal(value, value), -1 - flat, flat), past_the_end)


def winning_position(rank: Expr) -> Expr:
    return where(rank < 0, -1 - rank, rank)


@_of_each_rank("max_pool{}d_with_indices")
def max_pool(
    rank: int,
    op: OpBuilder,
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> None:
    windows = Windows(rank, kernel_size, stride or kernel_size, padding, dilation)
    source, sizes = windows.padded(op, x, op.shape[-rank:], x.dtype.limits[0], ceil_mode), x.shape[-rank:]
    past_the_end = prod(map(largest, sizes))

    def tap(*at: Index) -> Expr:
        return source[*at[: -2 * rank], *windows.taps(at[-2 * rank : -rank], at[-rank:])]

    def ranked(*at: Index) -> Expr:
        place = [i - w.padding for i, w in zip(windows.taps(at[-2 * rank : -rank], at[-rank:]), windows.each)]
        own = rank_of_tap(tap(*at), peak[at[:-rank]], _flat_position(place, sizes), past_the_end)
        return guarded([guard for index, size in zip(place, sizes) for guard in within(index, size)], own, past_the_end)

    peak = op.result(tap, over=windows.sizes, reducer="max")
    best = op.stage("rank", op.shape, ranked, over=windows.sizes, reducer="min", order=x.dimension_order)
    op.result(lambda *at: winning_position(best[at]), suffix="indices")


@_of_each_rank("max_pool{}d_with_indices_backward")
def max_pool_backward(
    rank: int,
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
    windows = Windows(rank, kernel_size, stride or kernel_size, padding, dilation)
    op.trusted_positions[indices.buffer.name] = prod(map(largest, x.shape[-rank:]))

    def term(outer: Indices, window: Indices, offsets: Indices) -> Expr:
        place = [n * w.stride + offset - w.padding for n, offset, w in zip(window, offsets, windows.each)]
        has_won = equal(indices.anywhere([*outer, *window]), _flat_position(place, x.shape[-rank:]))
        return where(has_won, grad.padded([*outer, *window], 0), 0)

    total = windows.sum_over_windows(op, x.shape[:-rank], term)
    op.result(lambda *at: total(at[:-rank], at[-rank:]))


def _divisor(
    windows: Windows, at: Sequence[Index], x: Operand, count_padding: bool, override: int | None, dtype: DType
) -> Expr:
    """A window's size, less what overhangs the tensor, or its padding if that counts."""
    if override is not None:
        return const(override, dtype)
    lengths = []
    for index, window, size in zip(at, windows.each, x.shape[-windows.rank :]):
        start, margin = index * window.stride - window.padding, window.padding * count_padding
        if isinstance(size, int) and start.lo >= -margin and start.hi + window.size <= size + margin:
            lengths.append(const(window.size, dtype))
        else:
            first, end = position(start), position(as_index(size) + margin)
            lengths.append((minimum(first + window.size, end) - maximum(first, -margin)).to(dtype))
    return reduce(mul, lengths)


@_of_each_rank("avg_pool{}d")
def avg_pool(
    rank: int,
    op: OpBuilder,
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> None:
    windows = Windows(rank, kernel_size, stride or kernel_size, padding, 1)
    source = windows.padded(op, x, op.shape[-rank:], 0, ceil_mode)

    def tap(*at: Index) -> Expr:
        return source[*at[: -2 * rank], *windows.taps(at[-2 * rank : -rank], at[-rank:])]

    total = op.stage("sum", op.shape, tap, over=windows.sizes, order=op.dimension_order)
    op.result(
        lambda *at: total[at] / _divisor(windows, at[-rank:], x, count_include_pad, divisor_override, total.dtype)
    )


@_of_each_rank("avg_pool{}d_backward")
def avg_pool_backward(
    rank: int,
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
    windows = Windows(rank, kernel_size, stride or kernel_size, padding, 1)

    def share(*at: Index) -> Expr:
        return grad[at] / _divisor(windows, at[-rank:], x, count_include_pad, divisor_override, grad.dtype.arithmetic)

    def term(outer: Indices, window: Indices, offsets: Indices) -> Expr:
        is_inside = (guard for offset, size in zip(offsets, windows.sizes) for guard in within(offset, size))
        return guarded(is_inside, shares.padded([*outer, *window], 0), 0)

    shares = op.stage("share", grad.shape, share, order=grad.dimension_order)
    total = windows.sum_over_windows(op, x.shape[:-rank], term)
    op.result(lambda *at: total(at[:-rank], at[-rank:]))
