"""Calls that PyTorch's kernels reject, though tracing lets them pass. They stay with PyTorch, which then raises.

Which types and numbers a kernel takes is written nowhere else, so the kernel itself is asked, on tiny tensors.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torch_autosched.torch_internals import tree_leaves, without_autocast, without_modes

_UNKNOWN = object()  # a number that depends on data
_MOST_ELEMENTS = 1 << 12  # a call with a larger tensor is tried with all its sizes cut down
# Their meta kernels check no sizes, so it would not show that cutting has spoilt a call. They take any type.
_WITH_UNCHECKED_SIZES = ("aten::slice_scatter", "aten::select_scatter")
# Their kernels want multiples of 8 or more, which their meta kernels do not check. Their definitions do.
_WITH_WHOLE_TILES = re.compile("aten::_(int_mm|scaled_mm|weight_int[48]pack_mm)")
_CUT_SIZE = 2  # a size of 1 would broadcast


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Call:
    text: str  # which tells 1 from 1.0 and True
    operator: Any = field(compare=False)
    arguments: Any = field(compare=False)


def rejection(operator: Any, args: Any, kwargs: Any) -> str | None:
    """What PyTorch says against a call of one of its own operators on these fake tensors, if anything."""
    # PyTorch itself has chosen an attention operator, or a backward one, for these arguments.
    if operator.namespace != "aten" or "attention" in operator.name() or "backward" in operator.name():
        return None
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_nested or (tensor.is_cuda and not torch.cuda.is_available()) for tensor in tensors):
        return None
    numbers = [_traced(number) for leaf in leaves for number in getattr(leaf, "shape", [leaf])]
    if any(number is _UNKNOWN for number in numbers):
        return None
    is_cut = any(prod(map(_traced, tensor.shape)) > _MOST_ELEMENTS for tensor in tensors)

    if is_cut and (operator.name() in _WITH_UNCHECKED_SIZES or _WITH_WHOLE_TILES.match(operator.name())):
        return None

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return _traced(value)
        shape = (min(size, _CUT_SIZE) if is_cut else size for size in map(_traced, value.shape))
        return _Tensor(tuple(shape), value.dtype, value.device)

    arguments = map_aggregate((args, kwargs), described)
    return _rejection(_Call(repr((operator, arguments)), operator, arguments), is_cut)


def unless_rejected(operator: Any, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A decomposition could replace a call that must raise with others that do not."""
    return NotImplemented if rejection(operator, args, kwargs) else rule(*args, **kwargs)


def _traced(value: Any) -> Any:
    """A symbolic number's value in the call that was traced."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return _UNKNOWN if value.node.hint is None else value.node.hint


@lru_cache(maxsize=1 << 12)
def _rejection(call: _Call, is_cut: bool) -> str | None:
    with without_modes(), without_autocast(), warnings.catch_warnings(action="ignore"):
        # Zeros are valid positions, and ones are valid divisors.
        if (error := _error(call, torch.zeros)) is None or _error(call, torch.ones) is None:
            return None
        is_spoilt_by_cutting = is_cut and _error(call, torch.zeros, "meta") is not None
    return None if is_spoilt_by_cutting else error


def _error(call: _Call, filled: Callable[..., torch.Tensor], device: str | None = None) -> str | None:
    def made(like: Any) -> Any:
        return filled(like.shape, dtype=like.dtype, device=device or like.device) if isinstance(like, _Tensor) else like

    args, kwargs = map_aggregate(call.arguments, made)
    try:
        call.operator(*args, **kwargs)
    except (RuntimeError, ValueError, TypeError, IndexError, OverflowError, AssertionError) as error:
        return None if isinstance(error, torch.OutOfMemoryError) else str(error).strip().partition("\n")[0]
    return None
