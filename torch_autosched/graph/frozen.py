"""Tensors that are computed from frozen weights alone, once for each set of them.

Instances of one class may share a graph, so results are looked up by the very tensors that a call passes in.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch.fx.node import map_aggregate

# Graphs for other sizes of one model use the same copies. Each lives for as long as some graph holds it.
_shared: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
_version_of = attrgetter("_version")


@dataclass(frozen=True)
class Weight:
    position: int  # among the graph's inputs


@dataclass(frozen=True, eq=False)
class Recipe:
    """A call, among whose arguments are weights and other recipes. Equal `names` stand for equal functions."""

    name: Hashable
    function: Callable[..., Any]
    args: Any
    kwargs: Any = field(default_factory=dict)


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Freezing is the user's promise, but a weight that is seen to have changed is not trusted."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class FrozenValues:
    """The results of `recipes`, as a function of the graph's inputs."""

    def __init__(self) -> None:
        self.recipes: list[Recipe] = []
        self.positions: list[int] = []  # of the weights that they read
        self._known: dict[tuple[int, ...], tuple[Any, list[torch.Tensor], Any]] = {}

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        weights = list(map(inputs.__getitem__, self.positions))
        counted = filterfalse(torch.Tensor.is_inference, weights)  # as `_stamp`, with no Python for each weight
        owner, stamps = tuple(map(id, weights)), [*map(torch.Tensor.data_ptr, weights), *map(_version_of, counted)]
        known = self._known.get(owner)
        if known is None or known[0] != stamps:
            self._known.pop(owner, None)
            with torch._C._DisableAutocast():
                values = [_evaluate(recipe, inputs, {}) for recipe in self.recipes]
            watchers = [weakref.ref(weight, lambda _: self._known.pop(owner, None)) for weight in weights]
            self._known[owner] = known = stamps, values, watchers
        return known[1]


def _key(value: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(value, Weight):
        return id(inputs[value.position]), _stamp(inputs[value.position])
    if isinstance(value, Recipe):
        return value.name, map_aggregate((value.args, value.kwargs), lambda leaf: _key(leaf, inputs))
    return repr(value)  # which tells 1 from 1.0 and True


def _evaluate(value: Any, inputs: Sequence[Any], done: dict[Recipe, Any]) -> Any:
    if not isinstance(value, Recipe):
        return inputs[value.position].detach() if isinstance(value, Weight) else value
    if value not in done:
        key = _key(value, inputs)
        if (result := _shared.get(key)) is None:
            args, kwargs = map_aggregate((value.args, value.kwargs), lambda leaf: _evaluate(leaf, inputs, done))
            result = value.function(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                _shared[key] = result
        done[value] = result
    return done[value]
