"""A kernel's first launch with some key."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from torch_autosched.autotuning.identity import digest, jitted_in, plain, whole_source
from torch_autosched.lowering.backends.triton.backend import CudaBackend, InterpreterBackend
from torch_autosched.lowering.backends.triton.internals import JITTED, InterpretedFunction
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.store.configs import KernelCase


class Launch(NamedTuple):
    """Of one config, with the heuristics and the grid worked out."""

    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Call:
    autotuner: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]  # with Triton's own `grid` and `warmup`

    @property
    def arguments(self) -> dict[str, Any]:
        """By the kernel's parameters."""
        names = self.autotuner.arg_names
        return dict(zip(names, self.args)) | {name: self.kwargs[name] for name in names if name in self.kwargs}

    @property
    def kernel(self) -> Any:
        """Under the heuristics."""
        kernel = self.autotuner.fn
        while isinstance(kernel, triton.runtime.Heuristics):
            kernel = kernel.fn
        return kernel

    def named(self, config: Any) -> dict[str, Any]:
        """What a hook is given."""
        return {**dict(zip(self.autotuner.arg_names, self.args)), **self.kwargs, **config.all_kwargs()}

    def case(self, target: Target) -> KernelCase:
        jitted, arguments = jitted_in(self.kernel), self.arguments
        key = {name: plain(arguments[name]) for name in self.autotuner.keys if name in arguments}
        for name, value in arguments.items():
            if dtype := getattr(getattr(value, "base", value), "dtype", None):  # a descriptor has its tensor's
                key[f"{name}.dtype"] = str(dtype).removeprefix("torch.")
        return KernelCase(jitted.fn.__name__, digest(whole_source(jitted)), json.dumps(key, sort_keys=True), target.key)

    def launch(self, config: Any) -> Launch:
        kwargs, layer = {**self.kwargs, **config.all_kwargs()}, self.autotuner.fn
        while isinstance(layer, triton.runtime.Heuristics):
            for name, heuristic in layer.values.items():
                kwargs[name] = heuristic({**dict(zip(layer.arg_names, self.args)), **kwargs})
            layer = layer.fn
        grid, _ = kwargs.pop("grid"), kwargs.pop("warmup", None)
        if callable(grid) and isinstance(layer, JITTED):
            parameters = {name: value for name, value in kwargs.items() if name in layer.arg_names}
            (bound := inspect.signature(layer.fn).bind(*self.args, **parameters)).apply_defaults()
            grid = grid(dict(bound.arguments))
        return Launch(grid, self.args, kwargs)

    def compiled(self, config: Any) -> Any:
        """In this process."""
        launch = self.launch(config)
        return self.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs)

    def is_empty(self, config: Any) -> bool:
        """Whether it launches no program."""
        try:
            return 0 in self.launch(config).grid
        except Exception:  # that config's trial will show why
            return False


def target_of(kernel: Any) -> Target:
    if isinstance(jitted_in(kernel), InterpretedFunction):
        return InterpreterBackend().target(None, 0)
    return CudaBackend().target(None, torch.cuda.current_device() if torch.cuda.is_available() else 0)
