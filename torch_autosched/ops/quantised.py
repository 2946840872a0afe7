"""Products of quantised factors: int8, float8 with scales, and weights of 8 or 4 bits.

A factor is widened in a stage of its own. Schedules never store such a stage: see `search.rules.unpacking`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr
from torch_autosched.lowering.ir.index import Index, ceil_div, largest
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.ops.definition import OpBuilder, Operand, define_op
from torch_autosched.ops.packed_weights import Unpacking, cpu_unpacking, gpu_unpacking
from torch_autosched.own_operators.integer_product import int8_mm, suits_cublas

aten = torch.ops.aten
SCALED_PRODUCTS = (aten._scaled_mm.default, aten._scaled_mm_v2.default)
_SCALE_BLOCK = 128
_GROUP_SIZES = (32, 64, 128, 256)  # that PyTorch's 4-bit kernels take
_MIDDLE_OF_4_BITS = 8


def _require(condition: bool, what: str) -> None:
    """Where PyTorch's own kernel raises, the call stays with it."""
    if not condition:
        raise DefinitionError(f"it needs {what}")


@define_op(int8_mm)
def _int8_mm(op: OpBuilder, a: Operand, b: Operand) -> None:
    op.result(lambda i, j, k: a[i, k].to(DType.int32) * b[k, j].to(DType.int32), over=a.shape[-1:])


@define_op(aten._int_mm.default)
def _int_mm(op: OpBuilder, a: Operand, b: Operand) -> None:
    _require(a.dtype in (DType.int8, DType.uint8) and b.dtype is DType.int8, "8-bit integers")
    if op.device.type != HOST:
        fits = suits_cublas(*map(largest, (a.shape[0], *b.shape)))
        _require(a.dtype is DType.int8 and fits, "int8, over 16 rows, and multiples of 8")
    _int8_mm(op, a, b)


def _converted(op: OpBuilder, suffix: str, x: Operand, dtype: DType) -> Operand:
    return op.stage(suffix, x.shape, lambda *at: x[at], dtype=dtype, order=x.dimension_order)


@define_op(aten._weight_int8pack_mm.default)
def _int8_weights(op: OpBuilder, x: Operand, weights: Operand, scales: Operand) -> None:
    _require(scales.shape == weights.shape[:1] and x.shape[1] == weights.shape[1], "a scale for each row of weights")
    _require(scales.dtype is x.dtype or op.device.type != HOST, "scales of the input's type")
    wide = _converted(op, "weights", weights, x.dtype)
    sums = op.stage("", op.shape, lambda i, j, k: x[i, k] * wide[j, k], over=x.shape[-1:])
    op.result(lambda i, j: sums[i, j] * scales[j].to(sums.dtype), suffix="scale")


def _with_4_bit_weights(
    op: OpBuilder, x: Operand, unpacking: Unpacking, group: int, scales_and_zeros: Operand, dtype: DType
) -> None:
    """Each weight is rounded to `dtype`."""
    width, depth = op.shape[1], x.shape[1]
    _require(group in _GROUP_SIZES and depth % group == 0, f"whole groups of one of the sizes {_GROUP_SIZES}")
    is_described = scales_and_zeros.shape == (depth // group, width, 2) and scales_and_zeros.dtype is x.dtype
    _require(is_described, "a scale and a zero of the input's type for each group")

    def weight(j: Index, k: Index) -> Expr:
        scale, zero = (scales_and_zeros[k // group, j, part] for part in (0, 1))
        return (unpacking.code(j, k) - _MIDDLE_OF_4_BITS).to(DType.float32) * scale + zero

    weights = op.stage("weights", (width, depth), weight, dtype=dtype, order=unpacking.dimension_order)
    op.result(lambda i, j, k: x[i, k] * weights[j, k], over=[depth])


@define_op(aten._weight_int4pack_mm_for_cpu.default)
def _int4_weights_on_a_cpu(op: OpBuilder, x: Operand, packed: Operand, group: int, scales_and_zeros: Operand) -> None:
    op.needs_in_memory(packed)
    _with_4_bit_weights(op, x, cpu_unpacking(packed, x.shape[1]), group, scales_and_zeros, DType.float32)


@define_op(aten._weight_int4pack_mm.default)
def _int4_weights_on_a_gpu(op: OpBuilder, x: Operand, packed: Operand, group: int, scales_and_zeros: Operand) -> None:
    _require(op.device.type != HOST and x.dtype is DType.bfloat16, "bfloat16 on a GPU")
    op.needs_in_memory(packed)
    _with_4_bit_weights(op, x, gpu_unpacking(packed, x.shape[1]), group, scales_and_zeros, DType.bfloat16)


class _Scales(NamedTuple):
    """Of a factor: `at(row or column, block of terms)`."""

    at: Callable[[Index, Index | int], Expr]
    has_blocks: bool


def _scales(scales: Operand, factor: Operand, terms_dim: int) -> _Scales:
    """One for the whole factor, or for each row or column, or for each 1×128 or 128×128 block."""
    _require(scales.dtype is DType.float32, "float32 scales")
    if set(scales.shape) <= {1}:
        return _Scales(lambda *_: scales[[0] * len(scales.shape)], has_blocks=False)
    _require(len(scales.shape) == 2, "a matrix of scales")
    (length, depth), (count, blocks) = (x.shape[::-1] if terms_dim == 0 else x.shape for x in (factor, scales))
    is_in_squares = count != length and isinstance(length, int) and count == ceil_div(length, _SCALE_BLOCK)
    _require(count == length or is_in_squares, "a scale for each row, or for each 128")
    _require(blocks == 1 or blocks * _SCALE_BLOCK == depth, "whole blocks of 128 terms")

    def at(line: Index, block: Index | int) -> Expr:
        indices = line // _SCALE_BLOCK if is_in_squares else line, block
        return scales[indices[::-1] if terms_dim == 0 else indices]

    return _Scales(at, has_blocks=blocks > 1)


@define_op(aten._scaled_mm.default)
def _scaled_mm(
    op: OpBuilder,
    a: Operand,
    b: Operand,
    scale_a: Operand,
    scale_b: Operand,
    bias: Operand | None = None,
    scale_result: Operand | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> None:
    if scale_result is not None or (op.dtype.is_float8 and op.device.type != HOST):
        raise DefinitionError("PyTorch's kernels differ in how they scale and saturate a float8 result")
    of_a, of_b = _scales(scale_a, a, terms_dim=1), _scales(scale_b, b, terms_dim=0)
    _require(of_a.has_blocks == of_b.has_blocks, "both factors scaled in blocks, or neither")
    _require(bias is None or bias.shape[-1:] == op.shape[1:] == bias.shape, "a bias for each column")
    if op.device.type == HOST:
        _require(not of_a.has_blocks, "a GPU for blocks of scales")
    else:
        _require(DType.float8_e4m3fn in (a.dtype, b.dtype), "an e4m3 factor")
        _require(bias is None or (bias.dtype.is_half and op.dtype.is_half), "half types, with a bias")
    left, right = _converted(op, "left", a, DType.float32), _converted(op, "right", b, DType.float32)

    if of_a.has_blocks:
        blocks = a.shape[1] // _SCALE_BLOCK

        def term(block: Index, i: Index, j: Index, k: Index) -> Expr:
            return left[i, block * _SCALE_BLOCK + k] * right[block * _SCALE_BLOCK + k, j]

        parts = op.stage("", (blocks, *op.shape), term, over=[_SCALE_BLOCK])
        sums = op.stage(
            "blocks", op.shape, lambda i, j, n: parts[n, i, j] * (of_a.at(i, n) * of_b.at(j, n)), over=[blocks]
        )
    else:
        sums = op.stage("", op.shape, lambda i, j, k: left[i, k] * right[k, j], over=a.shape[-1:])

    def body(i: Index, j: Index) -> Expr:
        scaled = sums[i, j] if of_a.has_blocks else sums[i, j] * of_a.at(i, 0) * of_b.at(j, 0)
        return scaled if bias is None else scaled + bias[j].to(DType.float32)

    op.result(body, suffix="scale")


@define_op(aten._scaled_mm_v2.default)
def _scaled_mm_by_recipes(
    op: OpBuilder,
    a: Operand,
    b: Operand,
    scale_a: Sequence[Operand],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Operand],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Operand | None,
    out_dtype: Any,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> None:
    kinds: Any = torch.nn.functional.ScalingType
    is_plain = list(recipe_a) == list(recipe_b) in ([int(kinds.TensorWise)], [int(kinds.RowWise)])
    if not is_plain or any((*swizzle_a, *swizzle_b)) or contraction_dim:
        raise DefinitionError("it is defined for one scale, or one for each row")
    _scaled_mm(op, a, b, scale_a[0], scale_b[0], bias)
