"""The options of `optimize`, `tune` and the `torch.compile` backend, checked in one place."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, fields
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

import torch

from torch_autosched.exports.merging import add_to_database
from torch_autosched.exports.serving import Server
from torch_autosched.lowering.backends.registry import (
    BACKENDS,
    architectures,
    best_kind,
    is_this_machines_arch,
    make_target,
    native_kind,
)
from torch_autosched.lowering.errors import AutoschedError, MissingCompilerError
from torch_autosched.lowering.files import AnyPath
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.context import TuneContext
from torch_autosched.search.measure.builder import shared_builder
from torch_autosched.search.measure.results import Workers
from torch_autosched.search.measure.runner import shared_runner
from torch_autosched.search.store.sqlite import SqliteDatabase
from torch_autosched.search.tuning.scheduler import SCHEDULERS, Budget, Policy
from torch_autosched.torch_internals import unwrapped_operator

DEFAULT_BUDGET_S = 60.0
KERNELS_VARIABLE = "TORCH_AUTOSCHED_KERNELS"
# The options that each of `torch.compile`'s modes stands for.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"budget_s": 5 * DEFAULT_BUDGET_S},
    "max-autotune-no-cudagraphs": {"budget_s": 5 * DEFAULT_BUDGET_S, "cuda_graphs": False},
    "lite": {"trials": 0, "cuda_graphs": False},
}


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_exclusion(value: Any) -> bool:
    def is_named(item: Any) -> bool:
        is_code = isinstance(item, torch.nn.Module) or hasattr(unwrapped_operator(item), "__name__")
        return item.isprintable() if isinstance(item, str) else is_code

    return value is None or all(map(is_named, value if isinstance(value, list | tuple | set | frozenset) else [value]))


def _is_schedules(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return value is None
    return all(isinstance(name, str) and (isinstance(one, Trace) or callable(one)) for name, one in value.items())


_FLAG: tuple[Callable[[Any], bool], str] = (lambda value: isinstance(value, bool), "True or False")
_OPEN_FLAG: tuple[Callable[[Any], bool], str] = (lambda value: isinstance(value, bool | None), "None, True or False")
_PATH: tuple[Callable[[Any], bool], str] = (lambda value: isinstance(value, str | os.PathLike | None), "a path")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "target": (lambda value: value in ("auto", *BACKENDS), f"one of auto, {', '.join(BACKENDS)}"),
    "arch": (
        lambda value: value in (None, *architectures()) or is_this_machines_arch(value),
        f"None or one of {', '.join(architectures())}",
    ),
    "budget_s": (lambda value: value is None or (_is_number(value, Real) and value >= 0), "0 or more seconds"),
    "trials": (lambda value: value is None or (_is_number(value, Integral) and value >= 0), "an integer, 0 or more"),
    "database": _PATH,
    "kernels": _PATH,
    "strict": _FLAG,
    "start_from": _PATH,
    "library": _FLAG,
    "freeze": _FLAG,
    "compact_weights": _OPEN_FLAG,
    "exact_random": _FLAG,
    "cuda_graphs": _OPEN_FLAG,
    "dynamic": _OPEN_FLAG,
    "exclude": (_is_exclusion, "a task's name, an operator, a submodule or its path or class, or a list of those"),
    "schedules": (_is_schedules, "a dict from tasks' names to traces or schedule functions"),
    "seed": (lambda value: _is_number(value, Integral), "an integer"),
    "verbose": _FLAG,
    "scheduler": (lambda value: value in list(SCHEDULERS), f"one of {', '.join(SCHEDULERS)}"),
    "early_stop": _FLAG,
    "search_graph": _FLAG,
    "ray_address": (
        lambda value: (
            value is None or (isinstance(value, str) and bool(re.fullmatch(r"auto|[^\s/]+:[0-9]{1,5}", value)))
        ),
        "'auto' or 'host:port'",
    ),
}


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    arch: str | None = None
    budget_s: float | None = None
    trials: int | None = None
    database: AnyPath | None = None
    kernels: AnyPath | None = None
    strict: bool = False
    start_from: AnyPath | None = None
    library: bool = True
    freeze: bool = False
    dynamic: bool | None = None
    seed: int = 0
    verbose: bool = True
    cuda_graphs: bool | None = None
    scheduler: str = "gain"
    early_stop: bool = True
    ray_address: str | None = None
    exclude: Any = None
    schedules: Mapping[str, Trace | Callable[..., object]] | None = None
    exact_random: bool = True
    compact_weights: bool | None = None
    search_graph: bool = True

    @staticmethod
    def parse(given: Mapping[str, Any], without: Collection[str] = (), also: Collection[str] = ()) -> Options:
        """`without` names options that the caller does not take, and `also` further ones that it has taken."""
        valid = [option.name for option in fields(Options) if option.name not in without]
        for name, value in given.items():
            if name not in valid:
                raise AutoschedError(f"unknown option {name!r}; the valid ones are {', '.join([*valid, *also])}")
            accepts, expected = _RULES[name]
            if not accepts(value):
                raise AutoschedError(f"option {name} must be {expected}, not {value!r}")
        plain: dict[str, Any] = {name: int(value) for name, value in given.items() if _is_number(value, Integral)}
        if given.get("kernels") is None:
            plain["kernels"] = os.environ.get(KERNELS_VARIABLE) or None
        if given.get("strict") and not (plain.get("kernels") or given.get("kernels")):
            warnings.warn(f"strict has no effect without the option kernels or {KERNELS_VARIABLE}", stacklevel=1)
        if given.get("ray_address") and not (plain.get("kernels") or given.get("kernels") or find_spec("ray")):
            raise AutoschedError("option ray_address needs Ray; install torch-autosched with its extra [ray]")
        return Options(**{**given, **plain})

    def server(self) -> Server | None:
        return None if self.kernels is None else Server(self.kernels, self.library, self.strict)

    def open_database(self) -> SqliteDatabase:
        database = SqliteDatabase(self.database)
        if self.start_from is not None:
            add_to_database(self.start_from, database)
        return database

    def budget(self) -> Budget:
        if self.kernels is not None:
            return Budget(0, 0)
        unlimited = self.budget_s is None and self.trials is None
        return Budget(DEFAULT_BUDGET_S if unlimited else self.budget_s, self.trials)

    def compacts(self, weight: torch.Tensor) -> bool:
        """Unasked, only in the host's memory. A GPU may have no room for the copy."""
        return weight.is_cpu if self.compact_weights is None else self.compact_weights

    def policy(self) -> Policy:
        return Policy(self.library, self.scheduler, self.early_stop)

    def workers(self, contexts: Sequence[TuneContext]) -> AbstractContextManager[Workers]:
        """For one search. A cluster gets its cores and GPUs back after it."""
        if self.ray_address is None:
            return nullcontext(Workers(shared_builder(), shared_runner()))
        from torch_autosched.search.cluster.remote_workers import ray_workers

        return ray_workers(self.ray_address, [context.task.target for context in contexts])

    def target_for(self, device: torch.device, must_compile: bool = True) -> Target:
        """The target for a graph whose work is on `device`."""
        kind = best_kind(device.type, must_compile) if self.target == "auto" else self.target
        return make_target(kind, self.arch, (device.index or 0) if native_kind(device.type) else 0)

    def require_runnable(self) -> None:
        """An exported file is served even without a compiler: from the cache, or else by PyTorch."""
        if self.target != "auto":
            with suppress(MissingCompilerError) if self.kernels else nullcontext():
                BACKENDS[self.target].require_runnable()
