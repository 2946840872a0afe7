"""Operators that only move elements: gathers, concatenation, padding and flips."""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, Number, const
from torch_autosched.lowering.ir.index import ZERO, Extent, Index, as_index, largest, less_than, within
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.division import floored
from torch_autosched.ops.functions import position

aten = torch.ops.aten
_MOST_PARTS = 16  # each element of a concatenation tests every part


def replaced(at: Sequence[Any], dim: int, index: Any) -> list[Any]:
    return [index if position == dim % len(at) else old for position, old in enumerate(at)]


@define_op(aten.embedding.default)
def embedding(op: OpBuilder, weight: Operand, indices: Operand, *for_backward: Any) -> None:
    op.result(lambda *at: weight.gather([indices[at[:-1]], at[-1]]))


@define_op(aten.gather.default)
def gather(op: OpBuilder, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> None:
    if not x.shape or not index.shape:
        raise DefinitionError("a tensor has no dimension to gather along")
    op.result(lambda *at: x.gather(replaced(at, dim, index[at])))


@define_op(aten.index_select.default)
def index_select(op: OpBuilder, x: Operand, dim: int, index: Operand) -> None:
    if not x.shape:
        raise DefinitionError("a tensor has no dimension to gather along")
    op.result(lambda *at: x.gather(replaced(at, dim, index.broadcast([at[dim]]))))


class Indexing:
    """`x[indices]`, with a tensor of positions or None for each of the first dimensions."""

    def __init__(self, x: Operand, indices: Sequence[Operand | None]) -> None:
        self._x, self._given = x, {dim: index for dim, index in enumerate(indices) if index is not None}
        given = self._given
        if any(index.dtype not in (DType.int32, DType.int64) for index in given.values()):
            raise DefinitionError("a mask gives a size that depends on data")
        self._rank = max(len(index.shape) for index in given.values())
        # The indices' shared dimensions take the place of adjacent indexed ones, and otherwise come first.
        self._first = min(given) if max(given) - min(given) < len(given) else 0

    @property
    def shape(self) -> list[Extent]:
        sizes = zip_longest(*(reversed(index.shape) for index in self._given.values()), fillvalue=1)
        shared = [max(alike, key=largest) for alike in sizes][::-1]
        others = [size for dim, size in enumerate(self._x.shape) if dim not in self._given]
        return [*others[: self._first], *shared, *others[self._first :]]

    def element(self, *at: Index) -> Expr:
        first, end, given = self._first, self._first + self._rank, self._given
        shared, others, dims = at[first:end], iter(at[:first] + at[end:]), range(len(self._x.shape))
        indices = [given[dim].broadcast(shared) if dim in given else next(others) for dim in dims]
        return self._x.gather(indices, wraps=True)


@define_op(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(op: OpBuilder, x: Operand, indices: Sequence[Operand | None]) -> None:
    op.result(Indexing(x, indices).element)


@define_op(aten.cat.default)
def cat(op: OpBuilder, tensors: Sequence[Operand], dim: int = 0) -> None:
    if len(tensors) > _MOST_PARTS:
        raise DefinitionError(f"it joins more than {_MOST_PARTS} tensors")
    starts = list(accumulate((as_index(part.shape[dim]) for part in tensors), initial=ZERO))

    def body(*at: Index) -> Expr:
        parts = [x.anywhere(replaced(at, dim, at[dim] - start)).to(op.dtype) for x, start in zip(tensors, starts)]
        value = parts.pop()
        while parts:
            value = guarded(less_than(at[dim] - starts[len(parts)], 0), parts.pop(), value)
        return value

    op.result(body)


@define_op(aten.constant_pad_nd.default)
def pad(op: OpBuilder, x: Operand, pad: Sequence[int], value: Number = 0) -> None:
    before = [*[0] * (len(x.shape) - len(pad) // 2), *pad[-2::-2]]
    op.result(lambda *at: x.padded([index - start for index, start in zip(at, before)], const(value, x.dtype)))


@define_op(aten.slice_backward.default)
def slice_backward(
    op: OpBuilder, grad: Operand, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> None:
    op.result(lambda *at: _in_a_slice(grad, at, dim, _first(start, sizes[dim]), step, 0))


@define_op(aten.slice_scatter.default)
def slice_scatter(
    op: OpBuilder, x: Operand, source: Operand, dim: int = 0, start: int | None = None, end: Any = None, step: int = 1
) -> None:
    if source.dtype is not x.dtype:
        raise DefinitionError("its tensors differ in type")
    op.result(lambda *at: _in_a_slice(source, at, dim, _first(start or 0, x.shape[dim]), step, x[at]))


@define_op(aten.select_scatter.default)
def select_scatter(op: OpBuilder, x: Operand, source: Operand, dim: int, index: int) -> None:
    dim, first = dim % len(x.shape), _first(index, x.shape[dim])
    op.result(lambda *at: guarded(within(at[dim] - first, 1), source[at[:dim] + at[dim + 1 :]].to(x.dtype), x[at]))


def _first(start: Extent, size: Extent) -> Index:
    if isinstance(start, int) and isinstance(size, int):
        return as_index(slice(start, None).indices(size)[0])
    if isinstance(start, int) and start < 0:
        raise DefinitionError("it starts some way before an end that is known only at run time")
    return as_index(start)


def _in_a_slice(
    part: Operand, at: Sequence[Index], dim: int, first: Index, step: int, otherwise: Expr | Number
) -> Expr:
    value = part.padded(replaced(at, dim, (at[dim] - first) // step), otherwise)
    return guarded(less_than((at[dim] - first) % step, 1), value, otherwise)


@define_op(aten.flip.default)
def flip(op: OpBuilder, x: Operand, dims: Sequence[int]) -> None:
    flipped = {dim % len(x.shape) for dim in dims if x.shape}
    lasts = [as_index(size) - 1 for size in x.shape]
    op.result(lambda *at: x[[lasts[dim] - index if dim in flipped else index for dim, index in enumerate(at)]])


@define_op(aten.roll.default)
def roll(op: OpBuilder, x: Operand, shifts: Sequence[int], dims: Sequence[int] = ()) -> None:
    if not x.shape or (not dims and len(x.shape) > 1):
        raise DefinitionError("it is defined along given dimensions")

    def source(dim: int, index: Index) -> Index | Expr:
        moves = [as_index(shift) for shift, along in zip(shifts, dims or [0]) if along % len(x.shape) == dim]
        shifted, size = index - sum(moves, ZERO), x.shape[dim]
        if isinstance(size, int):
            return shifted % size
        return floored(position(shifted), position(size.index))[1] if moves else index

    op.result(lambda *at: x.gather([source(dim, index) for dim, index in enumerate(at)]))


@define_op(aten.pixel_shuffle.default)
def pixel_shuffle(op: OpBuilder, x: Operand, factor: int) -> None:
    def body(*at: Index) -> Expr:
        *outer, c, i, j = at
        return x[*outer, (c * factor + i % factor) * factor + j % factor, i // factor, j // factor]

    op.result(body)


@define_op(aten.pixel_unshuffle.default)
def pixel_unshuffle(op: OpBuilder, x: Operand, factor: int) -> None:
    def body(*at: Index) -> Expr:
        *outer, c, i, j = at
        return x[*outer, c // factor**2, i * factor + c // factor % factor, j * factor + c % factor]

    op.result(body)


@define_op(aten.repeat.default)
def repeat(op: OpBuilder, x: Operand, repeats: Sequence[int]) -> None:
    dims = list(zip(range(-len(x.shape), 0), x.shape))
    op.result(lambda *at: x[[at[dim] if repeats[dim] == 1 else at[dim] % size for dim, size in dims]])
