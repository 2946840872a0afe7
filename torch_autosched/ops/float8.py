"""What is too large for float8_e4m3fn. Kernels saturate, as newer releases of PyTorch do; older ones give NaN."""

from functools import cache
from math import nan

import torch

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.ops.functions import where
from torch_autosched.torch_internals import without_modes

_LARGEST_THAT_ROUNDS_DOWN = 464.0


@cache
def _pytorch_saturates() -> bool:
    with without_modes():
        return not torch.tensor(2 * _LARGEST_THAT_ROUNDS_DOWN, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def before_e4m3(value: Expr) -> Expr:
    """A value that a kernel converts as this PyTorch does the given one."""
    if _pytorch_saturates():
        return value
    wide = value.to(DType.float32)
    return where(abs(wide) > _LARGEST_THAT_ROUNDS_DOWN, nan, wide)
