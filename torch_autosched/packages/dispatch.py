"""What `load` returns. It finds the graph for a call's arguments, and remembers that for their shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from torch_autosched.packages.file import PackageError
from torch_autosched.packages.kernels import Json
from torch_autosched.packages.structure import CONSTANTS, Path, UnplainValue, described, leaves_by_path
from torch_autosched.packages.values import constant_from_json
from torch_autosched.torch_internals import is_autocast_on, without_autocast

Tensors = list[torch.Tensor]
_REMEMBERED_SHAPES = 4096


class Graph:
    """One graph, for one range of sizes."""

    def __init__(self, data: Json, run: Callable[..., Any]) -> None:
        self._inputs, self._symbols, self._run = data["inputs"], data["symbols"], run
        self.paths = [tuple(one["path"]) for one in self._inputs]
        self.constants = {tuple(path): constant_from_json(value) for path, value in data["constants"]}
        self._kinds = [(getattr(torch, one["dtype"]), torch.device(one["device"])) for one in self._inputs]
        self._shapes = [self._evaluator(one["shape"]) for one in self._inputs]
        self._strides = [self._evaluator(one["strides"]) for one in self._inputs]
        self.depends_on_strides = data.get("depends_on_strides", False)
        self._sizes = self._evaluator(data["sizes"])
        self._is_inside = self._evaluator([" and ".join(f"({test})" for test in data["conditions"]) or "True"])

    def _evaluator(self, expressions: Sequence[str] | None) -> Callable[..., Any]:
        result = "None" if expressions is None else f"({''.join(f'{text}, ' for text in expressions)})"
        return eval(f"lambda {', '.join(self._symbols)}: {result}", {"math": math, "torch": torch})

    def mismatch(self, leaves: Mapping[Path, Any]) -> str | None:
        """How the arguments differ from its own, in anything but their sizes."""
        if leaves.keys() != {*self.paths, *self.constants}:
            ours, given = (", ".join(map(described, paths)) for paths in ([*self.paths, *self.constants], leaves))
            return f"it takes {ours or 'nothing'}, and was given {given or 'nothing'}"
        for path, value in self.constants.items():
            if type(leaves[path]) is not type(value) or leaves[path] != value:
                return f"{described(path)} must be {value!r}, as when it was tuned"
        for path, (dtype, device), one in zip(self.paths, self._kinds, self._inputs):
            tensor = leaves[path]
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
                return f"{described(path)} must be a dense tensor"
            if (tensor.dtype, tensor.device) != (dtype, device):
                return f"{described(path)} must be {dtype} on {device}, not {tensor.dtype} on {tensor.device}"
            if one["shape"] is not None and tensor.dim() != len(one["shape"]):
                return f"{described(path)} must have {len(one['shape'])} dimensions, not {tensor.dim()}"
        return None

    def route(self, leaves: Mapping[Path, Any]) -> Callable[[Tensors], Any] | None:
        """For calls with these very shapes and strides, a function of their tensors. None outside its range."""
        tensors = [leaves[path] for path in self.paths]
        symbols = tuple(tensors[position].size(dim) for position, dim in self._symbols.values())
        if not self._is_inside(*symbols)[0]:
            return None
        if any(shape(*symbols) not in (None, tensor.shape) for shape, tensor in zip(self._shapes, tensors)):
            return None
        run = partial(self._run, *symbols, self._sizes(*symbols))
        given = [path for path, value in leaves.items() if isinstance(value, torch.Tensor)]  # in the call's order
        strides = [steps(*symbols) for steps in self._strides]
        if given == self.paths and all(steps in (None, t.stride()) for steps, t in zip(strides, tensors)):
            return run
        if self.depends_on_strides and not all(map(_lies_as, tensors, strides)):
            return None
        order = [given.index(path) for path in self.paths]
        return lambda tensors: run([_with_strides(tensors[n], steps) for n, steps in zip(order, strides)])


def _lies_as(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> bool:
    return all(size == 1 or own == step for size, own, step in zip(tensor.shape, tensor.stride(), strides or ()))


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> torch.Tensor:
    if strides in (None, tensor.stride()):
        return tensor
    assert strides is not None
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Package:
    """Called like the model that was packaged. Its results never record gradients."""

    def __init__(self, manifest: Json, graphs: Sequence[Graph]) -> None:
        self._graphs, self._names, self._ranges = graphs, manifest["positional"], manifest["ranges"]
        self._defaults = {name: constant_from_json(value) for name, value in manifest["defaults"].items()}
        self._routes: dict[Hashable, Callable[[Tensors], Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [len(args), *kwargs]
        tensors: Tensors = []
        _gather((*args, *kwargs.values()), key, tensors)
        run = self._routes.get(found := tuple(key)) or self._add_route(found, args, kwargs)
        if is_autocast_on():  # the graph holds the casts that were asked for when it was traced
            with without_autocast():
                return run(tensors)
        return run(tensors)

    def _add_route(self, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Tensors], Any]:
        try:
            leaves = leaves_by_path(by_name(self._names, self._defaults, args, kwargs))
        except UnplainValue as error:
            raise PackageError(f"the package cannot take this call: {error}") from None
        alike = (graph for graph in self._graphs if not graph.mismatch(leaves))
        if run := next(filter(None, (graph.route(leaves) for graph in alike)), None):
            if len(self._routes) >= _REMEMBERED_SHAPES:
                self._routes.clear()
            self._routes[key] = run
            return run
        mismatches = [graph.mismatch(leaves) for graph in self._graphs]
        if all(mismatches):
            raise PackageError(f"the package cannot take this call: {min(filter(None, mismatches), key=len)}")
        shapes = (f"{described(path)} {list(t.shape)}" for path, t in leaves.items() if isinstance(t, torch.Tensor))
        message = f"the package has no graph for {', '.join(shapes)}; its largest is for {self._ranges}"
        if any(graph.depends_on_strides for graph in self._graphs):
            message += ", and its results depend on strides, so those must be as when it was tuned"
        raise PackageError(message)


def by_name(
    names: Sequence[str], defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments, without the constants that only repeat their defaults."""
    named = {names[n] if n < len(names) else f"argument {n}": arg for n, arg in enumerate(args)}
    if repeated := named.keys() & kwargs.keys():
        raise PackageError(f"the package got two values for {min(repeated)}")

    def is_default(name: str, value: Any) -> bool:
        return name in defaults and type(value) is type(defaults[name]) and value == defaults[name]

    return {name: value for name, value in (named | dict(kwargs)).items() if not is_default(name, value)}


def _gather(values: Any, key: list[Any], tensors: Tensors) -> None:
    """All that a route depends on goes into the key."""
    for value in values:
        if isinstance(value, torch.Tensor):
            is_dense = value.layout is torch.strided and not value.is_nested
            key += (value.shape, value.stride(), value.dtype, value.device) if is_dense else (None,)
            tensors.append(value.detach() if value.requires_grad else value)
        elif isinstance(value, CONSTANTS):
            key += type(value), value
        elif isinstance(value, Mapping):
            key.append(tuple(value))
            _gather(value.values(), key, tensors)
        elif isinstance(value, list | tuple):
            key += list, len(value)
            _gather(value, key, tensors)
        else:
            key.append(type(value))
