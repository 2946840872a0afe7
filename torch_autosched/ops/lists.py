"""Operators on lists of tensors, as optimizers use them, traced as one operator for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_autosched.torch_internals import operator_on_lists

aten = torch.ops.aten
_SAME_NAMES = """add sub mul div neg abs sqrt rsqrt reciprocal exp expm1 log log1p sigmoid tanh sign pow lerp
    addcmul addcdiv"""


def list_decompositions() -> dict[Any, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _SAME_NAMES.split()}
    functions |= {name: partial(_with_a_value, getattr(torch, name)) for name in ("addcmul", "addcdiv")}
    functions |= dict.fromkeys(("maximum", "clamp_min"), torch.clamp_min)
    functions |= dict.fromkeys(("minimum", "clamp_max"), torch.clamp_max)
    functions |= {"copy": aten.copy.default, "zero": torch.zeros_like, "norm": _norm}
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in functions.items():
        packet = operator_on_lists(name)
        # Those two take a tensor that holds a number for each position.
        unusual = ("Tensor",) if name in ("addcmul", "addcdiv") else ()
        overloads = (one for one in packet.overloads() if "out" not in one and one not in unusual)
        table |= {getattr(packet, overload): partial(_for_each, function) for overload in overloads}
    return table


def _for_each(function: Callable[..., Tensor], *arguments: Any, **named: Any) -> Any:
    """An argument that is no list serves every position."""
    if len(lengths := {len(given) for given in arguments if isinstance(given, list | tuple)}) != 1:
        return NotImplemented
    (count,) = lengths
    columns = (given if isinstance(given, list | tuple) else [given] * count for given in arguments)
    return [function(*row, **named) for row in zip(*columns)] or NotImplemented


def _with_a_value(function: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return function(x, a, b, value=value)


def _norm(x: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, order, dtype=dtype)
