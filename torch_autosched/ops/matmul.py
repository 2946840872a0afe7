"""Matrix products."""

from collections.abc import Callable

import torch

from torch_autosched.lowering.ir.expr import Expr, Number
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.elementwise import element

aten = torch.ops.aten


def _term(a: Operand, b: Operand) -> Callable[..., Expr]:
    def term(*indices: Index) -> Expr:
        *batch, i, j, k = indices
        return a[*batch, i, k] * b[*batch, k, j]

    return term


@define_op(aten.mm.default, aten.bmm.default)
def mm(op: OpBuilder, a: Operand, b: Operand) -> None:
    op.result(_term(a, b), over=a.shape[-1:])


@define_op(aten.addmm.default, aten.baddbmm.default)
def addmm(op: OpBuilder, bias: Operand, a: Operand, b: Operand, beta: Number = 1, alpha: Number = 1) -> None:
    product = op.stage("", op.shape, _term(a, b), over=a.shape[-1:])

    def body(*at: Index) -> Expr:
        scaled = product[at] if alpha == 1 else product[at] * alpha
        if beta == 0:  # the bias is then ignored, NaN included
            return scaled
        offset = element(bias, op.dtype, at)
        return scaled + (offset if beta == 1 else offset * beta)

    op.result(body, suffix="bias")


@define_op(aten.mv.default)
def mv(op: OpBuilder, a: Operand, b: Operand) -> None:
    op.result(lambda i, k: a[i, k] * b[k], over=b.shape)


@define_op(aten.dot.default)
def dot(op: OpBuilder, a: Operand, b: Operand) -> None:
    op.result(lambda k: a[k] * b[k], over=b.shape)
