"""A graph with its kernels in place, as a list of steps in JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from torch_autosched.graph.runtime.frozen_values import Recipe, Weight
from torch_autosched.graph.runtime.substitution import Substituted
from torch_autosched.packages.kernels import Json
from torch_autosched.packages.values import to_json
from torch_autosched.packaging.contents import Contents
from torch_autosched.packaging.watching import refusal


@dataclass(frozen=True)
class Reference:
    json: Json


def steps_of(graph: Substituted, inputs: Sequence[Any], contents: Contents) -> tuple[list[Json], list[Any]]:
    """The steps and the outputs. Each of the `inputs` is a `Reference`, a weight or a constant."""
    held, _, frozen, given = graph.graph.find_nodes(op="placeholder")
    tables: dict[Node, Sequence[Any]] = {held: graph.held, frozen: graph.frozen.recipes, given: inputs}
    values: dict[Node, Any] = {}
    recipes: dict[Recipe, Json] = {}
    steps: list[Json] = []

    def encoded(value: Any) -> Any:
        return value.json if isinstance(value, Reference) else to_json(value, other)

    def other(value: Any) -> Any:
        if isinstance(value, Node):
            return encoded(values[value])
        if isinstance(value, Weight):
            if isinstance(inputs[value.position], Reference):
                raise refusal("it is frozen, and takes a parameter as an argument")
            return encoded(inputs[value.position])
        if isinstance(value, Recipe) and value not in recipes:
            recipes[value] = contents.frozen(step(value.function, value.args, value.kwargs))
        if isinstance(value, Recipe):
            return recipes[value]
        if isinstance(value, torch.Tensor):
            return contents.weight(value)
        raise refusal(f"its graph holds a {type(value).__name__}")

    def step(function: Any, args: Sequence[Any], kwargs: Any) -> Json:
        return contents.step(function, list(map(encoded, args)), encoded(dict(kwargs)))

    for node in graph.graph.nodes:
        first: Any = node.args[0] if node.args else None
        if node.op == "output":
            return steps, list(map(encoded, first))
        if node.target is getitem and isinstance(first, Node) and first in tables:
            values[node] = tables[first][node.args[1]]  # type: ignore[call-overload]
        elif node.op != "placeholder" and first is not given:  # which is only cleared
            is_a_run = node.op == "call_method"
            steps.append(
                step(values[first], node.args[1:], {}) if is_a_run else step(node.target, node.args, node.kwargs)
            )
            values[node] = Reference({"step": len(steps) - 1})
    raise AssertionError("the graph has no output")
