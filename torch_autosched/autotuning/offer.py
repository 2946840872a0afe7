"""The configs to choose from: a list, or every combination of some knobs' values.

A search and the files know a config by its description, which is plain data. A description only ever picks among the
user's own configs, so nothing in a file reaches a kernel.
"""

from __future__ import annotations

import copy
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import triton

from torch_autosched.autotuning.call import Call
from torch_autosched.autotuning.identity import Plain, digest, plain
from torch_autosched.lowering.backends.triton.internals import compiler_option_names
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.search.knobs.space import KnobSpace, distinct

FEW = 32  # configs, which are all timed
_MOST_FOR_PRUNING = 1 << 17
_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # of `triton.Config`

Description = Mapping[str, Plain]


def described(config: Any) -> dict[str, Plain]:
    hook = {"pre_hook": config.pre_hook} if config.pre_hook else {}
    return {name: plain(value) for name, value in (config.all_kwargs() | hook).items() if value is not None}


class Offer(ABC):
    size: int
    first: Any

    @property
    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def find(self, description: Description) -> Any:
        """The config, or None if it is not among these."""

    @abstractmethod
    def every(self) -> list[Any]: ...

    @abstractmethod
    def some(self, count: int) -> list[Any]:
        """The same ones each time."""

    @abstractmethod
    def space(self, seed: int) -> KnobSpace:
        """Of descriptions."""

    def pruned_for(self, call: Call) -> Offer:
        if conflicts := call.kwargs.keys() & self.first.kwargs.keys():
            raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)} must be left to the autotuner")
        if not call.autotuner.early_config_prune and not call.autotuner.perf_model:
            return self
        twin = copy.copy(call.autotuner)  # so that other threads see nothing of it
        twin.configs, twin.nargs = self.every(), dict(zip(twin.arg_names, call.args))
        if not (kept := list(twin.prune_configs(dict(call.kwargs)))):
            raise AutoschedError(f"prune_configs_by leaves none of the configs of {twin.base_fn.__name__}")
        return Listed(kept)


class Listed(Offer):
    def __init__(self, configs: Sequence[Any]) -> None:
        self._configs: dict[str, Any] = {}
        for config in configs:
            self._configs.setdefault(_text(described(config)), config)
        self.size, self.first = len(self._configs), configs[0]

    @property
    def digest(self) -> str:
        return digest(" ".join(sorted(self._configs)))

    def find(self, description: Description) -> Any:
        return self._configs.get(_text(description)) or self._configs.get(_text(_with_defaults(description)))

    def every(self) -> list[Any]:
        return list(self._configs.values())

    def some(self, count: int) -> list[Any]:
        return self.every()[:count]

    def space(self, seed: int) -> KnobSpace:
        descriptions = list(map(json.loads, self._configs))
        names = sorted({name for description in descriptions for name in description})
        return KnobSpace.of_list([{name: one.get(name) for name in names} for one in descriptions], seed)


class Knobs(Offer):
    def __init__(self, knobs: Mapping[str, Iterable[Any]], parameters: Sequence[str]) -> None:
        if not isinstance(knobs, Mapping) or not knobs:
            raise AutoschedError(f"knobs must be a dict from each name to a list of its values, not {knobs!r}")
        if unknown := [name for name in knobs if name not in (*parameters, *_FIELDS, *compiler_option_names())]:
            raise AutoschedError(f"knob {unknown[0]!r} is no parameter of the kernel, and no option of Triton's")
        given = {name: {plain(value): value for value in distinct(name, values)} for name, values in knobs.items()}
        self._values = {name: {value: value} for name, value in described(triton.Config({})).items()} | given
        self.size = prod(map(len, self._values.values()))
        self.first = self._config(next(iter(values)) for values in self._values.values())

    @property
    def digest(self) -> str:
        return digest(json.dumps({name: list(values) for name, values in self._values.items()}, sort_keys=True))

    def find(self, description: Description) -> Any:
        description = _with_defaults(description)
        is_offered = all(description.get(name) in values for name, values in self._values.items())
        return self._config(map(description.get, self._values)) if is_offered else None

    def every(self) -> list[Any]:
        if self.size > _MOST_FOR_PRUNING:
            raise AutoschedError(
                f"prune_configs_by takes at most {_MOST_FOR_PRUNING:,} configs, and the knobs make {self.size:,}"
            )
        return list(map(self._config, product(*self._values.values())))

    def if_few(self) -> list[Any]:
        return self.every() if self.size <= FEW else []

    def some(self, count: int) -> list[Any]:
        rng, choices = random.Random(0), list(map(list, self._values.values()))
        return [self.first, *(self._config(map(rng.choice, choices)) for _ in range(count - 1))]

    def space(self, seed: int) -> KnobSpace:
        return KnobSpace(self._values, None, seed)

    def _config(self, choices: Iterable[Plain]) -> Any:
        chosen = {name: values[choice] for (name, values), choice in zip(self._values.items(), choices)}
        fields = {name: chosen.pop(name) for name in _FIELDS if name in chosen}
        return triton.Config(chosen, **fields)


def _with_defaults(description: Description) -> Description:
    return {**described(triton.Config({})), **description}


def _text(description: Description) -> str:
    return json.dumps({name: value for name, value in description.items() if value is not None}, sort_keys=True)
