"""The values that kernels are checked on. The same draw always gives the same ones, on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.runtime.launcher import may_overlap
from torch_autosched.search.measure.checking.slicing import chunks

Draw = Callable[[int, torch.Generator], Tensor]  # so many values for a floating-point input
Fill = Callable[[Program, Sequence[Tensor]], None]  # writes the values of a program's inputs

# A large tensor is filled chunk by chunk from one pool of values, each time from another place in it.
_CHUNK, _PLACES, _HOP = 1 << 20, 1 << 16, 25_031


def _uniform(low: float, high: float) -> Draw:
    return lambda count, rng: torch.empty(count).uniform_(low, high, generator=rng)


def _normal(scale: float) -> Draw:
    return lambda count, rng: torch.randn(count, generator=rng) * scale


def small_integers(count: int, rng: torch.Generator) -> Tensor:
    return torch.tensor([-2.0, -1.0, 1.0, 2.0])[torch.randint(4, (count,), generator=rng)]


large_mean = _uniform(100, 101)  # a sum of these loses its later terms, unless it is added up in blocks


def mostly_zeros(share_of_others: float) -> Draw:
    return lambda count, rng: small_integers(count, rng).where(torch.rand(count, generator=rng) < share_of_others, 0)


# Tried in turn, until the results are mostly finite: roots need positive inputs, and exp small ones.
DOMAINS = (_normal(1), _uniform(0.5, 1.5), _normal(0.05), _uniform(0.01, 0.1), _uniform(2, 4))


def drawing(draw: Draw) -> Fill:
    def fill(program: Program, tensors: Sequence[Tensor]) -> None:
        rng = torch.Generator().manual_seed(0)
        for buffer, tensor in zip(program.inputs, tensors):
            target = _distinct(buffer, tensor)
            if may_overlap(Buffer.of(buffer.name, target.shape, buffer.strides, buffer.dtype)):
                target = tensor.as_strided([buffer.span], [1])  # or a GPU's threads would race to write one element
            count = target.numel() if target.numel() <= _CHUNK else _CHUNK + _PLACES
            values = draw if buffer.dtype.is_float else partial(_integers, buffer, program)
            pool = values(count, rng).to(tensor.dtype).to(tensor.device)
            for number, part in enumerate(target[chunk] for chunk in chunks(target.shape, _CHUNK)):
                start = number * _HOP % _PLACES
                part.copy_(pool[start : start + part.numel()].view(part.shape))

    return fill


def copying(given: Sequence[Tensor]) -> Fill:
    def fill(program: Program, tensors: Sequence[Tensor]) -> None:
        for buffer, tensor, values in zip(program.inputs, tensors, given):
            target, source = _distinct(buffer, tensor), _distinct(buffer, values)
            for chunk in chunks(target.shape, _CHUNK):  # or a change of layout would take a whole copy on the card
                target[chunk].copy_(source[chunk])

    return fill


def _distinct(buffer: Buffer, tensor: Tensor) -> Tensor:
    """Without the repeats along the dimensions that the buffer is broadcast over."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in buffer.strides)]


def _may_be_quantised(buffer: Buffer, program: Program) -> bool:
    """Then all its bits are drawn. Small values would hide an instruction that saturates, or a misplaced 4 bits."""
    is_shifted = any("shr" in compute.operations and buffer in compute.reads for compute in program.computes)
    holds_weights = buffer.dtype.is_quantised or (buffer.dtype is DType.int32 and is_shifted)
    return holds_weights and any(map(is_product, program.computes))


def _integers(buffer: Buffer, program: Program, count: int, rng: torch.Generator) -> Tensor:
    low, high = {DType.bool: (0, 2), DType.uint8: (0, 17)}.get(buffer.dtype, (-8, 9))
    if _may_be_quantised(buffer, program):
        low, high = int(buffer.dtype.limits[0]), int(buffer.dtype.limits[1]) + 1
    allowed = program.allowed_values().get(buffer)
    if buffer.name in program.trusted_positions:
        low, high = 0, program.trusted_positions[buffer.name]
    elif allowed and allowed.zero:  # positions, which should reach a whole table
        low, high = allowed.start, allowed.stop
    elif allowed:
        low, high = max(low, allowed.start), min(high, allowed.stop)
    values = torch.randint(low, high, (count,), generator=rng)
    return values.masked_fill(values == 0, 1) if allowed and not allowed.zero else values
