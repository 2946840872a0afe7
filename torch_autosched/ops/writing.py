"""Operators that change some elements of an input in place."""

from collections.abc import Sequence
from math import prod

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index, largest
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.indexing import Indexing, replaced

aten = torch.ops.aten


@define_op(aten.copy_.default)
def copy_(op: OpBuilder, x: Operand, source: Operand, non_blocking: bool = False) -> None:
    op.write(x.shape, lambda *at: source.broadcast(at), lambda *at: x[at], x.dimension_order)


@define_op(aten.index_copy_.default)
def index_copy_(op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand) -> None:
    if not x.shape or len(source.shape) != len(x.shape):
        raise DefinitionError("a tensor has no dimension to write along")
    _require_any_order([index])

    def place(*at: Index) -> Expr:
        return x.gather(replaced(at, dim, index.broadcast([at[dim]])))

    op.write(source.shape, lambda *at: source[at], place, x.dimension_order)


@define_op(aten.index_put_.default)
def index_put_(
    op: OpBuilder, x: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> None:
    if accumulate:
        raise DefinitionError("it accumulates")
    _require_any_order([index for index in indices if index is not None])
    indexing = Indexing(x, indices)
    if len(values.shape) > len(indexing.shape):
        raise DefinitionError("its values have more dimensions than their places")
    op.write(indexing.shape, lambda *at: values.broadcast(at), indexing.element, range(len(indexing.shape)))


@define_op(aten.scatter_.src)
def scatter_(op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand) -> None:
    if not (x.shape and index.shape and source.shape):
        raise DefinitionError("a tensor has no dimension to write along")
    if op.device.type == HOST and index.shape[dim] != 1:
        raise DefinitionError("on the CPU the last value for a position wins, and a kernel keeps no order")
    _require_any_order([index])
    op.write(index.shape, lambda *at: source[at], lambda *at: x.gather(replaced(at, dim, index[at])), x.dimension_order)


def _require_any_order(positions: Sequence[Operand]) -> None:
    """PyTorch leaves open which value a repeated position gets, unless it is told to be deterministic."""
    if torch.are_deterministic_algorithms_enabled() and any(prod(map(largest, x.shape)) > 1 for x in positions):
        raise DefinitionError("its positions might repeat, and deterministic algorithms were asked for")
