"""What a kernel assumes of its inputs' values, and does not check itself."""

import torch

from torch_autosched.lowering.errors import DivisorError


def check_divisor(tensor: torch.Tensor) -> None:
    """Fails as PyTorch would. On a GPU this does not wait for the answer."""
    if tensor.is_cuda:
        torch.ops.aten._assert_async.default(tensor.all())
    elif not tensor.all():
        raise DivisorError("ZeroDivisionError: an integer is divided by zero")
