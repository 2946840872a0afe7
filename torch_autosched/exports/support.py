"""The helpers that standalone launchers hold a copy of. They import nothing of this package."""

from collections.abc import Sequence

import torch


def _input(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """The tensor, or a copy, with these strides and an aligned start."""
    if tensor.shape != tuple(shape) or tensor.dtype != dtype or tensor.device != device:
        found = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype}{list(shape)} on {device}, not {found}")
    fits = all(size == 1 or a == b for size, a, b in zip(shape, strides, tensor.stride()))
    if fits and tensor.data_ptr() % 16 == 0 and not tensor.is_neg():
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    if copy.untyped_storage().nbytes() < tensor.nbytes and not torch.allclose(
        copy, tensor, rtol=0, atol=0, equal_nan=True
    ):
        raise ValueError(f"the elements of {name} that share memory at strides {tuple(strides)} must be equal")
    return copy


def _size(name: str, value: int, most: int, multiple: int) -> int:
    if not 0 < value <= most or value % multiple:
        raise ValueError(f"{name} must be a multiple of {multiple}, up to {most}, not {value}")
    return value


def _check_divisor(name: str, tensor: torch.Tensor) -> None:
    if not tensor.all():
        raise IndexError(f"{name} must hold no zero")


def _write_back(given: torch.Tensor, used: torch.Tensor) -> None:
    """The kernel may have got a copy with other strides."""
    if used is not given:
        given.detach().copy_(used)
