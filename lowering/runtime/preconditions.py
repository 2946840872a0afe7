"""What a kernel assumes of its inputs, and does not check itself."""

import torch

from torch_autosched.lowering.errors import DivisorError, InexactWeightError


def check_divisor(tensor: torch.Tensor) -> None:
    """Fails as PyTorch would. On a GPU this does not wait for the answer."""
    if tensor.is_cuda:
        torch.ops.aten._assert_async.default(tensor.all())
    elif not tensor.all():
        raise DivisorError("ZeroDivisionError: an integer is divided by zero")


def stored_exactly_as(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    narrow = weight.to(dtype)
    if not torch.equal(narrow.to(weight.dtype), weight):
        raise InexactWeightError(f"{dtype} does not hold a weight of shape {list(weight.shape)} exactly")
    return narrow


def laid_out_like(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself if its axes lie in the order of these strides, and otherwise a copy."""
    if tensor.stride() == strides:
        return tensor
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
