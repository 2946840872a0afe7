"""A task's operators as PyTorch's own kernels, in a form that a runner process can call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

import torch_autosched.own_operators  # noqa: F401  (a runner finds these by name too)
from torch_autosched.graph.sizes import Sizes
from torch_autosched.torch_internals import tree_map_only


@dataclass(frozen=True)
class _Value:
    position: int


@dataclass(frozen=True)
class _Format:
    """A memory format. PyTorch's own is pickled as a member of whichever loaded module has imported torch."""

    name: str


@dataclass(frozen=True)
class _Device:
    """Wherever the inputs are. A runner may know the model's GPU by another index, or use another one."""


@dataclass(frozen=True)
class LibraryCall:
    """Values are numbered: first the program's inputs, then the result of each step."""

    input_count: int
    steps: tuple[tuple[str, tuple[Any, ...], dict[str, Any]], ...]
    outputs: tuple[int, ...]

    @staticmethod
    def record(inputs: Mapping[Node, int], outputs: Sequence[Node], sizes: Sizes) -> LibraryCall:
        positions, first = dict(inputs), max(inputs.values()) + 1
        steps: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

        def visit(node: Node) -> Any:
            if isinstance(number := node.meta.get("val"), torch.SymInt):
                return sizes.largest(number)
            if isinstance(number, torch.SymFloat):
                return float(number.node.expr.subs(sizes.tops))
            if node not in positions:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), visit)
                args, kwargs = tree_map_only(torch.memory_format, lambda given: _Format(str(given)), (args, kwargs))
                args, kwargs = tree_map_only(torch.device, lambda _: _Device(), (args, kwargs))
                positions[node] = first + len(steps)
                steps.append(("getitem" if node.target is getitem else str(node.target), args, dict(kwargs)))  # type: ignore[arg-type]
            return _Value(positions[node])

        results = tuple(visit(node).position for node in outputs)
        return LibraryCall(first, tuple(steps), results)

    def __getstate__(self) -> dict[str, Any]:
        return {"input_count": self.input_count, "steps": self.steps, "outputs": self.outputs}

    @cached_property
    def _module(self) -> Any:
        """The steps as straight-line Python, so that timing them adds no interpretation."""
        graph = torch.fx.Graph()
        inputs = graph.placeholder("inputs")
        values = [graph.call_function(getitem, (inputs, position)) for position in range(self.input_count)]
        device = partial(graph.call_function, getattr, (values[0], "device"))
        for name, *arguments in self.steps:
            function = getitem if name == "getitem" else reduce(getattr, name.split("."), torch.ops)
            args, kwargs = tree_map_only(_Value, lambda value: values[value.position], arguments)
            args, kwargs = tree_map_only(_Format, lambda f: getattr(torch, f.name.split(".")[-1]), (args, kwargs))
            args, kwargs = tree_map_only(_Device, lambda _: device(), (args, kwargs))
            values.append(graph.call_function(function, args, kwargs))  # type: ignore[arg-type]
        graph.output([values[position] for position in self.outputs])
        return torch.fx.GraphModule(torch.nn.Module(), graph).forward

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self._module(inputs)
