"""The sliding windows that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_autosched.lowering.ir.expr import Expr, Number
from torch_autosched.lowering.ir.index import Extent, Index, largest, less_than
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
