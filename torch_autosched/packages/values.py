"""The arguments of a graph's steps, as JSON. An object with one key is a value of the sort that the key names."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

import torch_autosched.own_operators  # noqa: F401  (a package may name these too)
from torch_autosched.lowering.runtime.preconditions import check_divisor, laid_out_like, stored_exactly_as
from torch_autosched.packages.file import PackageError
from torch_autosched.torch_internals import OpOverload

_OWN_FUNCTIONS = {function.__name__: function for function in (check_divisor, laid_out_like, stored_exactly_as)}
_MODULES: dict[str, Any] = {"operator": operator, "math": math, "torch": torch}


def to_json(value: Any, other: Callable[[Any], Any]) -> Any:
    """`other` gives the JSON for what is neither a constant nor a container."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, Mapping):
        return {"dict": [[key, to_json(inner, other)] for key, inner in value.items()]}
    if isinstance(value, list | tuple):
        items = [to_json(inner, other) for inner in value]
        return items if isinstance(value, list) else {"tuple": items}
    return other(value)


def constant_from_json(data: Any) -> Any:
    match data:
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"tuple": []}:
            return ()
        case dict() | list():
            raise ValueError(f"{data!r} is no constant")
    return data


def name_of_function(function: Any) -> str | None:
    """None for one that another process could not find."""
    if isinstance(function, OpOverload):
        return f"ops.{function}"
    name = getattr(function, "__name__", "")
    if _OWN_FUNCTIONS.get(name) is function:
        return name
    return next((f"{key}.{name}" for key, module in _MODULES.items() if getattr(module, name, None) is function), None)


def function_named(name: str) -> Callable[..., Any]:
    first, *rest = name.split(".")
    try:
        return reduce(getattr, rest, {"ops": torch.ops, **_MODULES, **_OWN_FUNCTIONS}[first])
    except AttributeError:
        raise PackageError(f"it calls {'.'.join(rest)}, which this process lacks; import what defines that") from None
