"""What a kernel assumes of its inputs' values. It is checked before the call, so that it fails as PyTorch would."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch

from torch_autosched.lowering.errors import DivisorError, PositionError
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.program import Allowed, Program


class ValueCheck:
    """Checks one input of a program. `where` gives the place of each run-time size among those of a call."""

    def __init__(self, program: Program, buffer: Buffer, where: Mapping[Size, int]) -> None:
        @lru_cache(maxsize=1)
        def allowed(sizes: tuple[int, ...]) -> Allowed:
            return program.allowed_values({size: sizes[n] for size, n in where.items()})[buffer]

        self._allowed = allowed

    def __call__(self, tensor: torch.Tensor, sizes: tuple[int, ...]) -> None:
        check_values(tensor, *self._allowed(sizes))


def check_values(tensor: torch.Tensor, start: int, stop: int, zero: bool) -> None:
    """The arguments are an `Allowed`. On a GPU this does not wait for the answer."""
    lowest, highest = torch.aminmax(tensor)
    if tensor.is_cuda:
        inside = (lowest >= start) & (highest <= stop - 1)
        torch.ops.aten._assert_async.default(inside if zero else inside & tensor.all())
    elif int(lowest) < start or int(highest) >= stop:
        raise PositionError(
            f"index out of range: found {int(lowest)} to {int(highest)}, expected {start} to {stop - 1}"
        )
    elif not zero and not tensor.all():
        raise DivisorError("ZeroDivisionError: an integer is divided by zero")
