"""How far a compiled model's results are from eager's."""

from __future__ import annotations

from math import inf

import torch

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def relative_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Of the worst result: the norm of its error over its own, or for integers the share that differ."""
    is_alike = [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]
    pairs = ((a.detach(), b.detach()) for a, b in zip(actual, expected) if b.numel())
    return max((_error(a, b) for a, b in pairs), default=0.0) if is_alike else inf


def usual_tolerance(tensors: list[torch.Tensor]) -> float:
    """For a computation whose narrowest type is among these."""
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.backends.cuda.matmul.fp32_precision == "tf32" or any(tensor.is_cuda for tensor in tensors):
        dtypes.add(torch.float16)  # as precise as TF32, which cuDNN uses by default
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    if is_same.all() or not (expected.is_floating_point() or expected.is_complex()):
        return 1 - float(is_same.double().mean())
    wide = torch.promote_types(expected.dtype, torch.float64)
    difference = (actual.to(wide) - expected.to(wide)).masked_fill(is_same, 0)
    return float((difference.norm() / expected.to(wide).nan_to_num(0, 0, 0).norm()).nan_to_num(inf, inf))
