"""Operators that only move elements: gathers, concatenation, padding and flips."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, Number, const
from torch_autosched.lowering.ir.index import ZERO, Index, as_index, less_than
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.definition import OpBuilder, Operand, define_op

aten = torch.ops.aten
_MOST_PARTS = 16  # each element of a concatenation tests every part


def _replaced(at: Sequence[Index], dim: int, index: Any) -> list[Any]:
    return [index if position == dim % len(at) else old for position, old in enumerate(at)]


@define_op(aten.embedding.default)
def embedding(op: OpBuilder, weight: Operand, indices: Operand, *for_backward: Any) -> None:
    op.result(lambda *at: weight.gather([indices[at[:-1]], at[-1]]))


@define_op(aten.gather.default)
def gather(op: OpBuilder, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> None:
    if not x.shape or not index.shape:
        raise DefinitionError("a tensor has no dimension to gather along")
    op.result(lambda *at: x.gather(_replaced(at, dim, index[at])))


@define_op(aten.index_select.default)
def index_select(op: OpBuilder, x: Operand, dim: int, index: Operand) -> None:
    if not x.shape:
        raise DefinitionError("a tensor has no dimension to gather along")
    op.result(lambda *at: x.gather(_replaced(at, dim, index.broadcast([at[dim]]))))


@define_op(aten.index.Tensor)
def index(op: OpBuilder, x: Operand, indices: Sequence[Operand | None]) -> None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype not in (DType.int32, DType.int64) for index in given.values()):
        raise DefinitionError("a mask gives a size that depends on data")
    rank = max(len(index.shape) for index in given.values())
    # The indices' shared dimensions take the place of adjacent indexed ones, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0

    def body(*at: Index) -> Expr:
        shared, others = at[first : first + rank], iter(at[:first] + at[first + rank :])
        dims = range(len(x.shape))
        return x.gather([given[dim].broadcast(shared) if dim in given else next(others) for dim in dims], wraps=True)

    op.result(body)


@define_op(aten.cat.default)
def cat(op: OpBuilder, tensors: Sequence[Operand], dim: int = 0) -> None:
    if len(tensors) > _MOST_PARTS:
        raise DefinitionError(f"it joins more than {_MOST_PARTS} tensors")
    starts = list(accumulate((as_index(part.shape[dim]) for part in tensors), initial=ZERO))

    def body(*at: Index) -> Expr:
        parts = [x.anywhere(_replaced(at, dim, at[dim] - start)).to(op.dtype) for x, start in zip(tensors, starts)]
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
        value = grad.padded(_replaced(at, dim, (at[dim] - first) // step), 0)
        return guarded(less_than((at[dim] - first) % step, 1), value, 0)

    op.result(body)


@define_op(aten.flip.default)
def flip(op: OpBuilder, x: Operand, dims: Sequence[int]) -> None:
    flipped = {dim % len(x.shape) for dim in dims if x.shape}
    op.result(lambda *at: x[[x.shape[dim] - 1 - index if dim in flipped else index for dim, index in enumerate(at)]])


@define_op(aten.repeat.default)
def repeat(op: OpBuilder, x: Operand, repeats: Sequence[int]) -> None:
    op.result(lambda *at: x[[index % size for index, size in zip(at[len(at) - len(x.shape) :], x.shape)]])
