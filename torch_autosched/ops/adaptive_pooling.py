"""Pooling to a given size. Window `i` of `count` reaches from `i * size / count` to `(i + 1) * size / count`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_, mul
from typing import Any

import torch

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, apply, const
from torch_autosched.lowering.ir.index import Extent, Index, ceil_div, largest
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import minimum, position, where
from torch_autosched.ops.pooling import rank_of_tap, winning_position

aten = torch.ops.aten


@dataclass(frozen=True)
class _Spans:
    """`count` spans that cover `size` elements. With the two swapped, they are the spans that cover one element."""

    count: Extent
    size: Extent

    @property
    def longest(self) -> int:
        if isinstance(self.count, int) and isinstance(self.size, int):
            return max(
                ceil_div((i + 1) * self.size, self.count) - i * self.size // self.count for i in range(self.count)
            )
        return min(
            largest(self.size), ceil_div(largest(self.size), self.count if isinstance(self.count, int) else 1) + 1
        )

    def start(self, number: Expr) -> Expr:
        return apply("quotient", number * _value(self.size), _value(self.count))

    def length(self, number: Expr) -> Expr:
        count = _value(self.count)
        return apply("quotient", (number + 1) * _value(self.size) + (count - 1), count) - self.start(number)


def _value(extent: Extent) -> Expr:
    return const(extent, DType.int64) if isinstance(extent, int) else position(extent.index)


class _Taps:
    """Element `offsets` of span `numbers`, along each of a tensor's last dimensions."""

    def __init__(self, spans: Sequence[_Spans], indices: Sequence[Index]) -> None:
        rank = len(spans)
        self._outer, numbers, offsets = indices[: -2 * rank], indices[-2 * rank : -rank], indices[-rank:]
        each = [(span, position(number), position(offset)) for span, number, offset in zip(spans, numbers, offsets)]
        self.exist = reduce(and_, (offset < span.length(number) for span, number, offset in each))
        self.places = [minimum(span.start(number) + offset, _value(span.size) - 1) for span, number, offset in each]

    def of(self, x: Operand) -> Expr:
        return x.gather([*self._outer, *self.places])


def _area(spans: Sequence[_Spans], numbers: Sequence[Expr], dtype: DType) -> Expr:
    return reduce(mul, (span.length(number) for span, number in zip(spans, numbers))).to(dtype.arithmetic)


def _spans(counts: Sequence[Extent], sizes: Sequence[Extent], rank: int) -> list[_Spans]:
    return [_Spans(count, size) for count, size in zip(counts[-rank:], sizes[-rank:])]


@define_op(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(op: OpBuilder, x: Operand, counts: Sequence[Any]) -> None:
    spans = _spans(op.shape, x.shape, rank := len(counts))

    def term(*indices: Index) -> Expr:
        taps = _Taps(spans, indices)
        return where(taps.exist, taps.of(x), 0)

    total = op.stage("sum", op.shape, term, over=[span.longest for span in spans], order=op.dimension_order)
    op.result(lambda *at: total[at] / _area(spans, list(map(position, at[-rank:])), x.dtype))


def _avg_pool_backward(op: OpBuilder, grad: Operand, x: Operand, rank: int) -> None:
    windows, covering = _spans(grad.shape, x.shape, rank), _spans(x.shape, grad.shape, rank)

    def term(*indices: Index) -> Expr:
        taps = _Taps(covering, indices)
        return where(taps.exist, taps.of(grad) / _area(windows, taps.places, grad.dtype), 0)

    op.result(term, over=[span.longest for span in covering])


define_op(aten._adaptive_avg_pool2d_backward.default)(lambda op, grad, x: _avg_pool_backward(op, grad, x, 2))
define_op(aten._adaptive_avg_pool3d_backward.default)(lambda op, grad, x: _avg_pool_backward(op, grad, x, 3))


@define_op(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(op: OpBuilder, x: Operand, counts: Sequence[Any]) -> None:
    spans = _spans(op.shape, x.shape, rank := len(counts))
    over, past_the_end = [span.longest for span in spans], reduce(mul, map(largest, x.shape[-rank:]))

    def tap(*indices: Index) -> Expr:
        taps = _Taps(spans, indices)
        return where(taps.exist, taps.of(x), x.dtype.limits[0])

    def ranked(*indices: Index) -> Expr:
        taps = _Taps(spans, indices)
        own = rank_of_tap(taps.of(x), peak[indices[:-rank]], _flat(spans, taps.places), past_the_end)
        return where(taps.exist, own, past_the_end)

    peak = op.result(tap, over=over, reducer="max")
    best = op.stage("rank", op.shape, ranked, over=over, reducer="min", order=x.dimension_order)
    op.result(lambda *at: winning_position(best[at]), suffix="indices")


def _flat(spans: Sequence[_Spans], places: Sequence[Expr]) -> Expr:
    return reduce(lambda flat, pair: flat * _value(pair[0].size) + pair[1], zip(spans[1:], places[1:]), places[0])


def _max_pool_backward(op: OpBuilder, grad: Operand, x: Operand, indices: Operand, rank: int) -> None:
    windows, covering = _spans(grad.shape, x.shape, rank), _spans(x.shape, grad.shape, rank)
    op.trusted_positions[indices.buffer.name] = reduce(mul, map(largest, x.shape[-rank:]))

    def term(*at: Index) -> Expr:
        taps, own = _Taps(covering, at), _flat(windows, list(map(position, at[-2 * rank : -rank])))
        return where(taps.exist & apply("eq", taps.of(indices), own), taps.of(grad), 0)

    op.result(term, over=[span.longest for span in covering])


define_op(aten.adaptive_max_pool2d_backward.default)(partial(_max_pool_backward, rank=2))
define_op(aten.adaptive_max_pool3d_backward.default)(partial(_max_pool_backward, rank=3))
