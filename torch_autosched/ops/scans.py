"""Cumulative sums and products."""

from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.ops.definition import OpBuilder, Operand, define_op

aten = torch.ops.aten


def _cumulative(combiner: str) -> Callable[..., None]:
    def definition(op: OpBuilder, x: Operand, dim: int, dtype: Any = None) -> None:
        if x.shape:
            op.scan(lambda *at: x[at], dim, combiner)
        else:
            op.result(lambda: x[()])

    return definition


define_op(aten.cumsum.default)(_cumulative("add"))
define_op(aten.cumprod.default)(_cumulative("mul"))
define_op(aten.logcumsumexp.default)(_cumulative("logaddexp"))
