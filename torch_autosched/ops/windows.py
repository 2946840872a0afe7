"""The sliding windows that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_autosched.lowering.ir.expr import Expr, Number
from torch_autosched.lowering.ir.index import Extent, Index, ceil_div, largest, less_than
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand

Indices = Sequence[Index]


@dataclass(frozen=True)
class Window:
    """Along one dimension, tap `k` of window `i` lies at `i * stride + k * dilation - padding`."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation


class Windows:
    """A window along each of a tensor's last dimensions."""

    def __init__(self, rank: int, *settings: Sequence[int] | int) -> None:
        """`settings` are the fields of `Window`, each given once or for every dimension."""
        lists = ([setting] if isinstance(setting, int) else list(setting) for setting in settings)
        self.each = [Window(*fields) for fields in zip(*(given * (rank // len(given)) for given in lists))]
        self.rank, self.sizes = rank, [window.size for window in self.each]

    def padded(self, op: OpBuilder, x: Operand, counts: Sequence[Extent], fill: Number, ceil: bool = False) -> Operand:
        """`x` with a border, so that `counts` windows fit; with `ceil` the last may overhang. Index it with `taps`."""
        lengths = [(largest(count) - 1) * w.stride + w.reach + 1 for count, w in zip(counts, self.each)]
        fit = (isinstance(size, int) and need <= size for need, size in zip(lengths, x.shape[-self.rank :]))
        if not any(window.padding for window in self.each) and (not ceil or all(fit)):
            return x

        def body(*at: Index) -> Expr:
            shifted = (index - window.padding for index, window in zip(at[-self.rank :], self.each))
            return x.padded([*at[: -self.rank], *shifted], fill)

        return op.stage("padded", [*x.shape[: -self.rank], *lengths], body, order=x.dimension_order, dtype=x.dtype)

    def taps(self, at: Indices, taps: Indices) -> list[Index]:
        return [i * window.stride + k * window.dilation for i, k, window in zip(at, taps, self.each)]

    def spread(self, op: OpBuilder, x: Operand, sizes: Sequence[Extent], fill: Number) -> Operand:
        """`x`, which has an element for each window over a tensor of `sizes`, set out at the windows' strides.

        Index it with `sources`, to find the windows that cover an element.
        """

        def body(*at: Index) -> Expr:
            starts = [(i + w.padding - w.reach, w.stride) for i, w in zip(at[-self.rank :], self.each)]
            on_grid = [guard for start, stride in starts for guard in less_than(start % stride, 1)]
            value = x.padded([*at[: -self.rank], *(start // stride for start, stride in starts)], fill)
            return guarded(on_grid, value, fill)

        lengths = [largest(size) + window.reach for size, window in zip(sizes, self.each)]
        return op.stage("spread", [*x.shape[: -self.rank], *lengths], body, order=x.dimension_order, dtype=x.dtype)

    def sources(self, at: Indices, taps: Indices) -> list[Index]:
        return [i + window.reach - k * window.dilation for i, k, window in zip(at, taps, self.each)]

    @property
    def overlaps(self) -> list[int]:
        """The most windows that reach over one element."""
        return [window.reach // window.stride + 1 for window in self.each]

    def sum_over_windows(
        self, op: OpBuilder, leading: Sequence[Extent], term: Callable[[Indices, Indices, Indices], Expr]
    ) -> Callable[[Indices, Indices], Expr]:
        """For each element of the next result, add `term(leading indices, window, offset in it)` over nearby windows.

        A window may not exist, or end before that offset. Elements are grouped by their phase, which is their offset
        from a stride, so that each group reads the windows in order.
        """
        rank, first, strides = self.rank, len(leading), [window.stride for window in self.each]
        counts = [ceil_div(largest(size) + w.padding, w.stride) for size, w in zip(op.shape[-rank:], self.each)]

        def body(*at: Index) -> Expr:
            phases, steps, back = at[first : first + rank], at[first + rank : -rank], at[-rank:]
            offsets = [phase + m * stride for phase, m, stride in zip(phases, back, strides)]
            return term(at[:first], [step - m for step, m in zip(steps, back)], offsets)

        def element(outer: Indices, at: Indices) -> Expr:
            shifted = [(i + window.padding, window.stride) for i, window in zip(at, self.each)]
            return total[*outer, *(i % stride for i, stride in shifted), *(i // stride for i, stride in shifted)]

        order = [0, *range(first, first + 2 * rank), *range(1, first)] if op.dimension_order[-1] == 1 else None
        total = op.stage("phases", (*leading, *strides, *counts), body, over=self.overlaps, order=order)
        return element
