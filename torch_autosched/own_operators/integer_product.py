"""A product of int8 matrices of any size, into int32. On a GPU, PyTorch's own takes only those that cuBLAS does."""

import torch
from torch import Tensor

from torch_autosched.own_operators.library import register

_FEWEST_ROWS, _MULTIPLE = 17, 8


def suits_cublas(rows: int, depth: int, width: int) -> bool:
    return rows >= _FEWEST_ROWS and depth % _MULTIPLE == width % _MULTIPLE == 0


def _int8_mm(a: Tensor, b: Tensor) -> Tensor:
    if suits_cublas(len(a), *b.shape) and a.is_contiguous() and b.mT.is_contiguous():
        return torch.ops.aten._int_mm.default(a, b)
    return (a.double() @ b.double()).long().int()  # float64 holds every such sum exactly


int8_mm = register(
    "int8_mm(Tensor a, Tensor b) -> Tensor",
    _int8_mm,
    lambda a, b: a.new_empty(a.shape[0], b.shape[1], dtype=torch.int32),
)
