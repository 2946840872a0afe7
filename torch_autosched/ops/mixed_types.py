"""Operators that, given operands of two types, return another type than their fake versions say.

A generated kernel goes by the fake version, so these are traced in a form for which the two agree. The casts fuse.
"""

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


def loss_gradient(rule: Rule, gradient: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    """It is computed in the common type, and has the input's."""
    common = reduce(torch.promote_types, (gradient.dtype, x.dtype, target.dtype))
    return rule(gradient.to(common), x.to(common), target.to(common), *rest).to(x.dtype)
