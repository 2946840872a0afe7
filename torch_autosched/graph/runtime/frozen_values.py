"""Tensors that are computed from frozen weights alone, once for each set of them.

Instances of one class may share a graph, so results are looked up by the very tensors that a call passes in.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch.fx.node import map_aggregate

from torch_autosched.graph.runtime.stamps import Stamps, stamp
from torch_autosched.torch_internals import without_autocast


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


class _Key:
    """Stands for one recipe on particular weights. It is compared by identity, however deep the recipe is."""


_keys: WeakValueDictionary[Hashable, _Key] = WeakValueDictionary()
# Graphs for other sizes of one model use the same copies. Each lives for as long as some graph holds it.
_shared: WeakValueDictionary[_Key, torch.Tensor] = WeakValueDictionary()


class FrozenValues:
    """The results of `recipes`, as a function of the graph's inputs."""

    def __init__(self) -> None:
        self.recipes: list[Recipe] = []
        self.positions: list[int] = []  # of the weights that they read
        self._known: dict[tuple[int, ...], tuple[Stamps, list[torch.Tensor], Any]] = {}

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        weights = list(map(inputs.__getitem__, self.positions))
        known = self._known.get(owner := tuple(map(id, weights)))
        if known is None or not known[0].match(weights):
            known = None  # so that the old results are freed before the new ones are made
            self._known.pop(owner, None)
            keys: dict[Recipe | Weight, Any] = {}
            with without_autocast():
                values = [_evaluate(recipe, inputs, keys, {}) for recipe in self.recipes]
            self._known[owner] = known = Stamps(weights), values, self._forgetting(owner, weights)
        return known[1]

    def _forgetting(self, owner: tuple[int, ...], weights: Sequence[torch.Tensor]) -> list[ref[Any]]:
        """Another tensor may get a freed one's id, and other weights its memory."""
        holder = ref(self)

        def forget(_: object) -> None:
            if alive := holder():
                alive._known.pop(owner, None)

        return [ref(part, forget) for weight in weights for part in (weight, weight.untyped_storage())]


def _key(value: Any, inputs: Sequence[Any], keys: dict[Recipe | Weight, Any]) -> Any:
    if not isinstance(value, Recipe | Weight):
        return repr(value)  # which tells 1 from 1.0 and True
    if value not in keys and isinstance(value, Weight):
        keys[value] = stamp(inputs[value.position])
    elif value not in keys and isinstance(value, Recipe):
        arguments = map_aggregate((value.args, value.kwargs), lambda leaf: _key(leaf, inputs, keys))
        keys[value] = _keys.setdefault((value.name, arguments), _Key())
    return keys[value]


def _evaluate(value: Any, inputs: Sequence[Any], keys: dict[Recipe | Weight, Any], done: dict[Recipe, Any]) -> Any:
    if not isinstance(value, Recipe):
        return inputs[value.position].detach() if isinstance(value, Weight) else value
    if value not in done:
        key = _key(value, inputs, keys)
        if (result := _shared.get(key)) is None:
            args, kwargs = map_aggregate((value.args, value.kwargs), lambda leaf: _evaluate(leaf, inputs, keys, done))
            result = value.function(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                _shared[key] = result
        done[value] = result
    return done[value]
