"""Operators that only move elements: gathers, concatenation, padding and flips."""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, Number, const
from torch_autosched.lowering.ir.index import ZERO, Extent, Index, as_index, largest, less_than
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand, define_op

aten = torch.ops.aten
_MOST_PARTS = 16  # each element of a concatenation tests every part


def replaced(at: Sequence[Index], dim: int, index: Any) -> list[Any]:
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


@define_op(aten.index.Tensor)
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
    first = slice(start, end).indices(sizes[dim])[0]

    def body(*at: Index) -> Expr:
        value = grad.padded(replaced(at, dim, (at[dim] - first) // step), 0)
        return guarded(less_than((at[dim] - first) % step, 1), value, 0)

    op.result(body)


@define_op(aten.flip.default)
def flip(op: OpBuilder, x: Operand, dims: Sequence[int]) -> None:
    flipped = {dim % len(x.shape) for dim in dims if x.shape}
    op.result(lambda *at: x[[x.shape[dim] - 1 - index if dim in flipped else index for dim, index in enumerate(at)]])


@define_op(aten.repeat.default)
def repeat(op: OpBuilder, x: Operand, repeats: Sequence[int]) -> None:
    op.result(lambda *at: x[[index % size for index, size in zip(at[len(at) - len(x.shape) :], x.shape)]])
