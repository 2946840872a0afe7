"""What a kernel assumes of its inputs' values. It is checked before the call, so that it fails as PyTorch would."""

from __future__ import annotations

import torch

from torch_autosched.lowering.errors import DivisorError, PositionError


def check_values(tensor: torch.Tensor, start: int, stop: int, zero: bool) -> None:
    """The arguments are an `Allowed`. On a GPU this does not wait for the answer."""
    lowest, highest = torch.aminmax(tensor)
    if tensor.is_cuda:
        inside = (lowest >= start) & (highest <= stop - 1)
        torch._assert_async(inside if zero else inside & tensor.all())
    elif int(lowest) < start or int(highest) >= stop:
        raise PositionError(
            f"index out of range: found {int(lowest)} to {int(highest)}, expected {start} to {stop - 1}"
        )
    elif not zero and not tensor.all():
        raise DivisorError("ZeroDivisionError: an integer is divided by zero")
