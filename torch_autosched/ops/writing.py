"""Operators that put values at given positions of a tensor, or combine them with what is there.

Each has a form that gives a changed copy, and most have one that changes an input in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr, Number, const
from torch_autosched.lowering.ir.index import Index
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.lowering.ir.write import has_atomic
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.elementwise import element
from torch_autosched.ops.functions import equal, where
from torch_autosched.ops.indexing import Indexing, replaced

aten = torch.ops.aten
_REDUCERS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
Writer = Callable[..., None]  # a definition, whose first operand is the destination


def _on_a_copy(*operators: Any) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        @define_op(*operators)
        def definition(op: OpBuilder, x: Operand, *args: Any, **kwargs: Any) -> None:
            writer(op, op.result(lambda *at: x[at]), *args, **kwargs)

        return writer

    return register


def _needs_order(op: OpBuilder, x: Operand, reducer: str | None, last_wins: bool = False) -> bool:
    """Where positions repeat. On the CPU the last value stays, which PyTorch promises only where `last_wins`."""
    is_asked_for = torch.are_deterministic_algorithms_enabled()
    if reducer is None:
        return is_asked_for or (op.device.type == HOST and (last_wins or x.buffer in op.results))
    return not has_atomic(reducer, x.dtype) or (is_asked_for and reducer == "add" and x.dtype.is_float)


def _require_dimensions(*tensors: Operand) -> None:
    if not all(tensor.shape for tensor in tensors):
        raise DefinitionError("a tensor has no dimension to write along")


def _along(x: Operand, dim: int, index: Operand, wraps: bool = False) -> Callable[..., Expr]:
    return lambda *at: x.gather(replaced(at, dim, index.broadcast([at[dim]])), wraps)


@define_op(aten.copy_.default)
def copy_(op: OpBuilder, x: Operand, source: Operand, non_blocking: bool = False) -> None:
    op.write(x.shape, lambda *at: source.broadcast(at), lambda *at: x[at], x.dimension_order)


@define_op(aten.index_copy_.default)
@_on_a_copy(aten.index_copy.default)
def index_copy(op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand) -> None:
    _require_dimensions(x, source)
    in_order = _needs_order(op, x, None)
    op.write(source.shape, lambda *at: source[at], _along(x, dim, index), x.dimension_order, None, in_order)


@define_op(aten.index_add_.default)
@_on_a_copy(aten.index_add.default)
def index_add(op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand, alpha: Number = 1) -> None:
    _require_dimensions(x, source)

    def term(*at: Index) -> Expr:
        return source[at] if alpha == 1 else source[at] * const(alpha, source.dtype)

    op.write(source.shape, term, _along(x, dim, index), x.dimension_order, "add", _needs_order(op, x, "add"))


@define_op(aten.index_fill_.int_Scalar)
@_on_a_copy(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(op: OpBuilder, x: Operand, dim: int, index: Operand, value: Operand | Number) -> None:
    _require_dimensions(x)
    shape = replaced(x.shape, dim, index.shape[0] if index.shape else 1)
    op.write(shape, lambda *at: element(value, x.dtype, at), _along(x, dim, index, wraps=True), x.dimension_order)


@define_op(aten.index_put_.default)
@_on_a_copy(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    op: OpBuilder, x: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> None:
    indexing, reducer = Indexing(x, indices), "add" if accumulate else None
    if len(values.shape) > len(indexing.shape):
        raise DefinitionError("its values have more dimensions than their places")
    order, in_order = range(len(indexing.shape)), _needs_order(op, x, reducer)
    op.write(indexing.shape, lambda *at: values.broadcast(at), indexing.element, order, reducer, in_order)


@define_op(aten.scatter_.src, aten.scatter_.value)
@_on_a_copy(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand | Number, reduce: str | None = None
) -> None:
    _require_dimensions(x, index, source if isinstance(source, Operand) else x)
    reducer = _REDUCERS[reduce] if reduce else None
    order_shows = bool(reducer) or (isinstance(source, Operand) and index.shape[dim] != 1)

    def value(*at: Index) -> Expr:
        return source[at] if isinstance(source, Operand) else element(source, x.dtype, at)

    def place(*at: Index) -> Expr:
        return x.gather(replaced(at, dim, index[at]))

    in_order = order_shows and _needs_order(op, x, reducer, last_wins=True)
    op.write(index.shape, value, place, x.dimension_order, reducer, in_order)


@define_op(aten.scatter_add_.default)
@_on_a_copy(aten.scatter_add.default)
def scatter_add(op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand) -> None:
    scatter(op, x, dim, index, source, "add")


@_on_a_copy(aten.scatter_reduce.two)
def scatter_reduce(
    op: OpBuilder, x: Operand, dim: int, index: Operand, source: Operand, reduce: str, include_self: bool = True
) -> None:
    if not include_self or reduce not in _REDUCERS:
        raise DefinitionError("this form is defined only through its decomposition")
    scatter(op, x, dim, index, source, reduce)


@define_op(aten.embedding_dense_backward.default)
def embedding_backward(
    op: OpBuilder, grad: Operand, indices: Operand, count: int, padding_idx: int, scale_grad_by_freq: bool
) -> None:
    if scale_grad_by_freq:
        raise DefinitionError("this form is defined only through its decomposition")
    table = op.result(lambda *_: const(0, grad.dtype))

    def term(*at: Index) -> Expr:
        return grad[at] if padding_idx < 0 else where(equal(indices[at[:-1]], padding_idx), 0, grad[at])

    def place(*at: Index) -> Expr:
        return table.gather([indices[at[:-1]], at[-1]])

    op.write(grad.shape, term, place, range(len(grad.shape)), "add", _needs_order(op, table, "add"))
