"""A call's arguments without their memory, so that a wrapper can make such a call again when it is packaged."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from torch_autosched.capture.modes import Modes
from torch_autosched.comparing.sharing import is_plain
from torch_autosched.packages.structure import UnplainValue, leaves_by_path

_MOST_KEPT_ELEMENTS = 1 << 16  # of a tensor of integers, which may be positions that must stay valid


class Skeleton:
    """It has an `obstacle` if the arguments hold more than tensors, constants and containers of those."""

    def __init__(self, module: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], modes: Modes) -> None:
        self.module, self.modes, self.obstacle = module, modes, ""
        try:
            leaves = leaves_by_path({**{f"argument {n}": arg for n, arg in enumerate(args)}, **kwargs})
        except UnplainValue as error:
            self.obstacle = str(error)
            return
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, torch.Tensor)]
        if all(map(is_plain, tensors)):
            self._arguments = copy.deepcopy((args, dict(kwargs)), {id(tensor): _Blank(tensor) for tensor in tensors})
        else:
            self.obstacle = "one of its inputs is sparse, nested or of a subclass"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New ones, with zeros in the place of most values."""
        return copy.deepcopy(self._arguments)


class _Blank:
    """A copy of it is a tensor again."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._layout, self._options = (tensor.shape, tensor.stride()), {"dtype": tensor.dtype, "device": tensor.device}
        span = sum((size - 1) * step for size, step in zip(*self._layout)) + 1
        is_kept = not tensor.is_floating_point() and tensor.numel() > 0 and span <= _MOST_KEPT_ELEMENTS
        self._memory = tensor.detach().as_strided([span], [1]).clone() if is_kept else None

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        tensor = torch.empty_strided(*self._layout, **self._options)  # type: ignore[arg-type]
        tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        if self._memory is not None:
            tensor.as_strided(self._memory.shape, [1]).copy_(self._memory)
        return tensor
