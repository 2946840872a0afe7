"""Operators that, given operands of two types, return another type than their fake versions say.

A generated kernel goes by the fake version, so these are traced in a form for which the two agree. The casts fuse.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torch_autosched.ops.layouts import Rule
from torch_autosched.ops.rejection import rejection

aten = torch.ops.aten
_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
# They compute in the common type, and return that of the argument at this position.
_LOSSES = {
    aten.huber_loss.default: 0,
    aten.soft_margin_loss.default: 0,
    aten.binary_cross_entropy.default: 0,
    aten.smooth_l1_loss_backward.default: 1,
    aten.soft_margin_loss_backward.default: 1,
}


def with_eagers_types(table: dict[Any, Rule]) -> dict[Any, Rule]:
    losses = {operator: partial(_loss, operator, n, table.get(operator)) for operator, n in _LOSSES.items()}
    return table | losses | {aten.normal.Tensor_Tensor: _normal}


def with_float32_statistics(table: dict[Any, Rule]) -> dict[Any, Rule]:
    """For a graph whose backward pass reads the statistics of its norms."""
    return table | {operator: partial(_norm, operator, table.get(operator)) for operator in _NORMS}


def _norm(operator: Any, rule: Rule | None, x: Tensor, *rest: Any) -> Any:
    """On the CPU, a half type with float32 weights has float32 statistics, as under autocast."""
    has_float32 = any(isinstance(given, Tensor) and given.dtype is torch.float32 for given in rest)
    is_mixed = x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) and has_float32
    if not is_mixed or rejection(operator, (x, *rest), {}):
        return rule(x, *rest) if rule else NotImplemented
    result, *statistics = operator(x.float(), *rest)
    return result.to(x.dtype), *statistics


def _loss(operator: Any, position: int, rule: Rule | None, *args: Any) -> Any:
    tensors = [given for given in args if isinstance(given, Tensor)]
    if not _are_mixed(tensors) or rejection(operator, args, {}):
        return rule(*args) if rule else NotImplemented
    common = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    promoted = (given.to(common) if isinstance(given, Tensor) else given for given in args)
    return operator(*promoted).to(args[position].dtype)


def _normal(mean: Tensor, deviation: Tensor, **options: Any) -> Any:
    """It draws in the mean's type."""
    if not _are_mixed([mean, deviation]):
        return NotImplemented
    return aten.normal.Tensor_Tensor(mean, deviation.to(mean.dtype), **options)


def _are_mixed(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.is_floating_point() for tensor in tensors) and len({tensor.dtype for tensor in tensors}) > 1
