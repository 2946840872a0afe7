"""What a packaged model takes and returns: tensors and constants, in tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

Path = tuple[Hashable, ...]  # an argument's name, and then the keys and positions that lead to a value inside it
CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class UnplainValue(Exception):
    pass


def leaves_by_path(values: Mapping[str, Any]) -> dict[Path, Any]:
    """An empty container counts as the constant `()`."""
    found: dict[Path, Any] = {}

    def enter(path: Path, value: Any) -> None:
        if isinstance(value, (torch.Tensor, *CONSTANTS)):
            found[path] = value
        elif not isinstance(value, Mapping | list | tuple):
            raise UnplainValue(f"{described(path)} is a {type(value).__name__}, and not a tensor, a tuple or a dict")
        elif not value:
            found[path] = ()
        else:
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                if not isinstance(key, str | int):
                    raise UnplainValue(f"{described(path)} has a {type(key).__name__} as a key")
                enter((*path, key), inner)

    for name, value in values.items():
        enter((name,), value)
    return found


def described(path: Path) -> str:
    return f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"
