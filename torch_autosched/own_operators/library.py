"""The registration with PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "torch_autosched"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")


def register(schema: str, implementation: Callable[..., Any], empty_results: Callable[..., Any]) -> Any:
    """Returns the operator."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, empty_results, "Meta")
    return getattr(getattr(torch.ops, NAMESPACE), name).default
