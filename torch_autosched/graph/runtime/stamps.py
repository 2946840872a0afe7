"""What shows that a frozen weight has changed. Freezing is the user's promise, but what can be seen is not ignored."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_autosched.torch_internals import after_each_load, version_of

_SAMPLE_BYTES = 32
_frozen: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # by their ids
_refreshes = 0


def refresh_frozen_weights() -> None:
    """Make each model with `freeze=True` read its weights again, at its next call."""
    global _refreshes
    _refreshes += 1


def stamp(weight: torch.Tensor) -> Hashable:
    layout = weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
    return id(weight), _refreshes, layout, None if weight.is_inference() else version_of(weight), bytes(_sample(weight))


class Stamps:
    """As `stamp` for a graph's weights, whose layouts Dynamo guards. A call runs no Python for each weight."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._are_counted = [not weight.is_inference() for weight in weights]
        _frozen.update(zip(map(id, weights), weights))
        _watch_fused_optimizers()
        if not all(self._are_counted):
            _watch_loading()
        self._marks = self._marks_of(weights)
        self._samples = [_sample(weight) for weight in weights if weight.is_cpu]
        self._contents = b"".join(self._samples)

    def _marks_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        versions = map(version_of, compress(weights, self._are_counted))
        return [_refreshes, *map(torch.Tensor.data_ptr, weights), *versions]

    def match(self, weights: Sequence[torch.Tensor]) -> bool:
        # The samples may be read only once the addresses are known to be the same.
        return self._marks_of(weights) == self._marks and b"".join(self._samples) == self._contents


def _sample(weight: torch.Tensor) -> Any:
    """A window on its first bytes, which shows most writes that PyTorch does not count. A GPU's would need a wait."""
    if not weight.is_cpu or not weight.data_ptr():
        return b""
    available = weight.untyped_storage().nbytes() - int(weight.storage_offset()) * weight.itemsize
    return memoryview((ctypes.c_char * min(_SAMPLE_BYTES, available)).from_address(weight.data_ptr()))


def _refresh_if_frozen(tensors: Iterable[Any]) -> None:
    if any(id(tensor) in _frozen for tensor in tensors):
        refresh_frozen_weights()


@functools.cache
def _watch_fused_optimizers() -> None:
    """Unlike the others, they do not count their writes."""

    def after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        _refresh_if_frozen(
            weight for group in optimizer.param_groups if group.get("fused") for weight in group["params"]
        )

    register_optimizer_step_post_hook(after_step)


@functools.cache
def _watch_loading() -> None:
    """Tensors made in inference mode count no writes, and PyTorch has no hook for the loading of every module."""
    after_each_load(_refresh_if_frozen)
