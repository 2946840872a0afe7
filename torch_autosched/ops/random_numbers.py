"""Random numbers inside kernels, and PyTorch's random operators in terms of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, IndexValue
from torch_autosched.lowering.ir.index import ZERO, Extent, Index, as_index, largest
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.layouts import traced_dimension_order
from torch_autosched.own_operators.random_numbers import BITS, new_seed, random_bits, uniform

aten = torch.ops.aten
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # float64 would want more bits than a draw has


def bits_at(seed: Operand, shape: Sequence[Extent], at: Sequence[Index]) -> Expr:
    """Those of one element of a contiguous tensor."""
    dtype = DType.int32 if math.prod(map(largest, shape)) < 1 << 31 else DType.int64
    last_varying = max((dim for dim, size in enumerate(shape) if dim and not isinstance(size, int)), default=0)
    inner, outer = ZERO, None
    for size, index in zip(shape[last_varying:], at[last_varying:]):
        inner = inner * largest(size) + index
    for dim in range(last_varying):  # an index cannot be multiplied by several run-time sizes, but a value can
        own = IndexValue(at[dim], dtype)
        outer = (own if outer is None else outer + own) * IndexValue(as_index(shape[dim + 1]), dtype)
    position: Expr = IndexValue(inner, dtype)
    if outer is not None:
        position += outer * math.prod(map(largest, shape[last_varying + 1 :]))
    high = (position >> 32).to(DType.int32) if dtype is DType.int64 else None
    return random_bits(position.to(DType.int32), high, seed[0], seed[1])


@define_op(uniform)
def _uniform(op: OpBuilder, seed: Operand, size: Any) -> None:
    shape = op.shape
    op.result(lambda *at: bits_at(seed, shape, at).to(DType.float32) * 2.0**-BITS)


def random_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.native_dropout.default: _dropout,
        aten.rand.default: partial(_of_a_size, _below_one),
        aten.randn.default: partial(_of_a_size, _normal),
        aten.rand.generator: partial(_of_a_size, _below_one),
        aten.randn.generator: partial(_of_a_size, _normal),
        aten.rand_like.default: partial(_like, _below_one),
        aten.randn_like.default: partial(_like, _normal),
        aten.uniform.default: _between,
        aten.normal_functional.default: _shifted_normal,
        aten.bernoulli.default: lambda x, generator=None: _bernoulli(x, x, generator),
        aten.bernoulli.p: _bernoulli,
    }


Draw = Callable[[], Tensor]  # gives new numbers in [0, 1) at each call


def _drawing_like(x: Tensor) -> Draw:
    """They count along the memory of `x`, so that a kernel that walks it makes neighbouring ones together."""
    order = traced_dimension_order(x)
    back = [order.index(dim) for dim in range(x.dim())]
    return lambda: uniform(new_seed(x.device), [x.shape[dim] for dim in order]).permute(back)


def _is_plain(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and x.device.type != "meta"


def _below_one(draw: Draw, dtype: torch.dtype) -> Tensor:
    """Rounding to a half type would give 1 now and then."""
    steps = round(2 / torch.finfo(dtype).eps)
    return draw() if dtype is torch.float32 else ((draw() * steps).floor() / steps).to(dtype)


def _normal(draw: Draw, dtype: torch.dtype) -> Tensor:
    """By Box and Muller's transform."""
    return ((-2 * (1 - draw()).log()).sqrt() * (2 * math.pi * draw()).cos()).to(dtype)


def _of_a_size(shaped: Callable[..., Tensor], size: Sequence[int], **named: Any) -> Any:
    dtype, device = named.get("dtype") or torch.get_default_dtype(), torch.device(named.get("device") or "cpu")
    if dtype not in _FLOATS or named.get("generator") or named.get("pin_memory") or device.type == "meta":
        return NotImplemented
    return shaped(lambda: uniform(new_seed(device), size), dtype)


def _like(shaped: Callable[..., Tensor], x: Tensor, **named: Any) -> Any:
    dtype = named.get("dtype") or x.dtype
    keeps_format = named.get("memory_format") in (None, torch.preserve_format) and not named.get("pin_memory")
    if dtype not in _FLOATS or not (keeps_format and _is_plain(x) and (named.get("device") or x.device) == x.device):
        return NotImplemented
    return shaped(_drawing_like(x), dtype)


def _between(x: Tensor, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Any:
    if generator or x.dtype is not torch.float32 or not _is_plain(x) or low > high:
        return NotImplemented
    drawn = _drawing_like(x)() * (high - low) + low
    return drawn.masked_fill(drawn >= high, low)


def _shifted_normal(x: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Any:
    if generator or x.dtype not in _FLOATS or not _is_plain(x) or std < 0:
        return NotImplemented
    return (_normal(_drawing_like(x), torch.float32) * std + mean).to(x.dtype)


def _bernoulli(x: Tensor, p: Tensor | float = 0.5, generator: Any = None) -> Any:
    if generator or not _is_plain(x) or not (isinstance(p, Tensor) or 0 <= p <= 1):
        return NotImplemented
    return (_drawing_like(x)() < (p.float() if isinstance(p, Tensor) else p)).to(x.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not (_is_plain(x) and x.is_floating_point() and 0 <= p < 1):
        return NotImplemented
    is_kept = _drawing_like(x)() >= p
    return x * is_kept * (1 / (1 - p)), is_kept
