"""Borders that mirror a tensor or repeat its edge, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Extent, Index, as_index, less_than
from torch_autosched.ops.conditions import guarded, narrow_position
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.functions import maximum, minimum
from torch_autosched.ops.indexing import replaced

aten = torch.ops.aten


def _borders(x: Operand, padding: Sequence[int]) -> dict[int, tuple[int, int]]:
    """For each dimension that has one, its widths before and after."""
    pairs = enumerate(zip(padding[::2], padding[1::2]))
    return {len(x.shape) - 1 - from_the_end: pair for from_the_end, pair in pairs if any(pair)}


def _mirrored(index: Index, size: Extent) -> Expr:
    return minimum(abs(narrow_position(index)), narrow_position(as_index(size) * 2 - 2 - index))


def _nearest(index: Index, size: Extent) -> Expr:
    return minimum(maximum(narrow_position(index), 0), narrow_position(as_index(size) - 1))


def _pad(inside: Callable[[Index, Extent], Expr], op: OpBuilder, x: Operand, padding: Sequence[int]) -> None:
    borders = _borders(x, padding)

    def body(*at: Index) -> Expr:
        return x.gather(
            [inside(i - borders[dim][0], x.shape[dim]) if dim in borders else i for dim, i in enumerate(at)]
        )

    op.result(body)


def _folded_back(grad: Operand, dim: int, before: int, size: Extent, *at: Index) -> Expr:
    """An element's own gradient, and those of its two mirror images."""
    index, last = at[dim], as_index(size) - 1
    own, first, second = (grad.padded(replaced(at, dim, i + before), 0) for i in (index, index * -1, last * 2 - index))
    return own + guarded(less_than(index * -1, 0), first, 0) + guarded(less_than(index - last, 0), second, 0)


def _from_the_border(grad: Operand, dim: int, before: int, size: Extent, *indices: Index) -> Expr:
    """At distance 0 an element's own gradient, and for the first and the last, those so far beyond them."""
    *at, distance = indices
    index, is_beyond = at[dim], less_than(distance * -1, 0)
    earlier, later = (grad.padded(replaced(at, dim, index + before + distance * sign), 0) for sign in (-1, 1))
    of_the_first = guarded(is_beyond + less_than(index, 1), earlier, 0)
    of_the_last = guarded(less_than(as_index(size) - index, 2), later, 0)
    return guarded(less_than(distance, 1), later, of_the_first + of_the_last)


def _gradient(mirrors: bool, op: OpBuilder, grad: Operand, x: Operand, padding: Sequence[int]) -> None:
    for dim, (before, after) in _borders(x, padding).items():
        body = partial(_folded_back if mirrors else _from_the_border, grad, dim, before, x.shape[dim])
        over = [] if mirrors else [max(0, before, after) + 1]
        grad = op.stage("folded", replaced(grad.shape, dim, x.shape[dim]), body, over=over, order=op.dimension_order)
    op.result(lambda *at: grad[at])


def _operators(name: str) -> list[object]:
    return [getattr(aten, name.format(rank)).default for rank in (1, 2, 3)]


@define_op(*_operators("reflection_pad{}d"))
def _reflection(op: OpBuilder, x: Operand, padding: Sequence[int]) -> None:
    _pad(_mirrored, op, x, padding)


@define_op(*_operators("replication_pad{}d"))
def _replication(op: OpBuilder, x: Operand, padding: Sequence[int]) -> None:
    _pad(_nearest, op, x, padding)


@define_op(*_operators("reflection_pad{}d_backward"))
def _reflection_backward(op: OpBuilder, grad: Operand, x: Operand, padding: Sequence[int]) -> None:
    _gradient(True, op, grad, x, padding)


@define_op(*_operators("replication_pad{}d_backward"))
def _replication_backward(op: OpBuilder, grad: Operand, x: Operand, padding: Sequence[int]) -> None:
    _gradient(False, op, grad, x, padding)
