"""Random numbers that follow from a seed and a position alone, so that any schedule draws the same ones."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from torch_autosched.own_operators.library import register

BITS = 24  # of each number: as many as a float32 holds
SEED_RANGE = (-(1 << 31), (1 << 31) - 1)
SEED_LENGTH = 2
# Those of triple32, from Christopher Wellons's hash prospector (public domain), as signed numbers.
_SHIFTS = (17, 11, 15)
_FACTORS = tuple(factor - (1 << 32) * (factor >> 31) for factor in (0xED5AD4BB, 0xAC4C1B51, 0x31848BAB))


def new_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, which `manual_seed`, checkpointing and CUDA graphs all know how to handle."""
    return torch.randint(*SEED_RANGE, (1, SEED_LENGTH), dtype=torch.int32, device=device)[0]


def random_bits(low: Any, high: Any, first_key: Any, second_key: Any) -> Any:
    """A number below `2 ** BITS`, from the halves of a position and of a seed.

    All are int32, either tensors or a kernel's expressions, and `high` may be None.
    """

    def stirred(x: Any, step: int) -> Any:
        return (x ^ _top_bits(x, 32 - _SHIFTS[step])) * _FACTORS[step]

    key = second_key if high is None else second_key + high * _FACTORS[0]
    return _top_bits(stirred(stirred(stirred(low ^ first_key, 0) + key, 1), 2), BITS)


def _top_bits(x: Any, count: int) -> Any:
    return (x >> (32 - count)) & ((1 << count) - 1)


def bits_at(positions: Tensor, seed: Tensor) -> Tensor:
    high = (positions >> 32).int() if positions.dtype is torch.int64 else None
    return random_bits(positions.int(), high, seed[0], seed[1])


def least_kept(probability: float) -> int:
    """Dropout keeps an element whose bits are at least this."""
    return round(probability * (1 << BITS))


def _uniform(seed: Tensor, size: Sequence[int]) -> Tensor:
    count = prod(size)
    positions = torch.arange(count, dtype=torch.int32 if count < 1 << 31 else torch.int64, device=seed.device)
    return bits_at(positions.view(size), seed).float() * 2.0**-BITS


uniform = register(
    "uniform(Tensor seed, SymInt[] size) -> Tensor",
    _uniform,
    lambda seed, size: seed.new_empty(size, dtype=torch.float32),
)
