"""Turn a package's steps into Python functions, in which all that follows from the weights is bound already."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.runtime.launcher import Launcher
from torch_autosched.packages.kernels import Json, plan_from_json
from torch_autosched.packages.values import constant_from_json, function_named
from torch_autosched.torch_internals import is_profiling


class Constants:
    """The weights, and the results of the `setup` steps, which all graphs share."""

    def __init__(self, weights: Sequence[torch.Tensor], kernels: Sequence[Lowered], setup: Sequence[Json]) -> None:
        self.kernels, self._weights, self._frozen = kernels, weights, list[Any]()
        for step in setup:
            if "plan" in step:
                function: Callable[..., Any] = Launcher(*plan_from_json(step["plan"], kernels))
            else:
                function = function_named(step["function"])
            self._frozen.append(function(*self.value(step["args"]), **self.value(step["kwargs"])))

    def value(self, data: Any) -> Any:
        match data:
            case {"weight": number}:
                return self._weights[number]
            case {"frozen": number}:
                return self._frozen[number]
            case {"tuple": items}:
                return tuple(map(self.value, items))
            case {"dict": pairs}:
                return {key: self.value(inner) for key, inner in pairs}
            case list():
                return list(map(self.value, data))
        return constant_from_json(data)


def function_of(graph: Json, constants: Constants) -> Callable[..., Any]:
    """It takes the values of the graph's symbols, its run-time sizes, and its input tensors. No step is looked up."""
    scope: dict[str, Any] = {"math": math, "torch": torch}
    last_uses: dict[int, int] = {}  # of each step's result
    steps = graph["steps"]

    def held(value: Any) -> str:
        scope[name := f"held_{len(scope)}"] = value
        return name

    def code(data: Any, reader: int) -> str:
        match data:
            case {"step": int(number)}:
                last_uses[number] = reader
                return f"value_{number}"
            case {"input": int(number)}:
                return f"inputs[{number}]"
            case {"size": str(expression)}:
                return f"({expression})"
            case {"tuple": items}:
                return f"({''.join(f'{code(item, reader)}, ' for item in items)})"
            case {"dict": pairs}:
                return f"{{{', '.join(f'{held(key)}: {code(inner, reader)}' for key, inner in pairs)}}}"
            case list():
                return f"[{', '.join(code(item, reader) for item in data)}]"
        return held(constants.value(data))

    def call(step: Json, number: int) -> str:
        args = step["args"]
        if "plan" in step:
            fixed = {n: constants.value(arg) for n, arg in enumerate(args) if arg.keys() & {"weight", "frozen"}}
            launcher = Launcher(*plan_from_json(step["plan"], constants.kernels), is_profiling, fixed)
            passed = (f"{code(arg, number)}, " for n, arg in enumerate(args) if n not in fixed)
            return f"{held(launcher.__call__)}({''.join(passed)}sizes=sizes)"
        keywords = [f"**{code(step['kwargs'], number)}"] if step["kwargs"]["dict"] else []
        return f"{held(function_named(step['function']))}({', '.join([*(code(a, number) for a in args), *keywords])})"

    calls, result = [call(step, number) for number, step in enumerate(steps)], code(graph["result"], len(steps))
    lines = [f"def run({''.join(f'{symbol}, ' for symbol in graph['symbols'])}sizes, inputs):"]
    for number, text in enumerate(calls):
        finished = [f"; del value_{value}" for value, reader in last_uses.items() if reader == number]
        lines.append(f"    value_{number} = {text}{''.join(finished)}")
    exec("\n".join([*lines, f"    return {result}"]), scope)
    return scope.pop("run")
