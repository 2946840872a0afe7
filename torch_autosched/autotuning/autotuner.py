"""The launch of an autotuned kernel. It is a subclass of Triton's, since PyTorch accepts nothing else."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
import triton

from torch_autosched.autotuning.call import Call
from torch_autosched.autotuning.choosing import Chooser
from torch_autosched.autotuning.guessing import shortlist
from torch_autosched.autotuning.offer import Knobs, Listed, Offer
from torch_autosched.autotuning.settings import Settings
from torch_autosched.autotuning.shelf import Shelf
from torch_autosched.torch_internals import never_traced

_TritonsAutotuner: Any = triton.runtime.Autotuner
_defaults: dict[str, Any] = {}
_one_at_a_time = threading.RLock()  # searches would spoil each other's times


@never_traced
def _run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Also for Triton's own instances. Its keys are Triton's, since libraries fill and clear `cache` themselves."""
    configs = self.__dict__.get("configs") or self.listed
    if len(configs) == 1 and len(self.__dict__.get("listed", configs)) == 1:
        config = configs[0]
    else:
        names = self.__dict__.get("autosched_names") or _names(self)
        named = dict(zip(names, args))
        for name in kwargs:
            if name in names:
                named[name] = kwargs[name]
        values = [named[name] for name in self.keys if name in named]
        key = (*values, *[str(value.dtype) for value in named.values() if hasattr(value, "dtype")])
        config = self.cache.get(key)
        if config is None:
            config = _first_launch(self, key, args, kwargs)
    self.best_config = config
    chosen = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(self.arg_names, args)), **kwargs, **chosen})
    return self.fn.run(*args, **kwargs, **chosen)


class Autotuner(_TritonsAutotuner):
    def __init__(
        self, *args: Any, knobs: Mapping[str, Iterable[Any]] | None, options: Mapping[str, Any], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        given = self.__dict__.pop("configs")
        self.autosched_options = options
        self.knobs = None if knobs is None else Knobs(knobs, self.arg_names)
        self.listed = given if self.knobs is None else self.knobs.if_few()
        self.shortlisted: list[Any] | None = None

    run = _run

    @cached_property
    def configs(self) -> list[Any]:
        """What `torch.compile` compiles. It has a grid for these alone, so later launches keep to them too."""
        options = _settings(self).options
        winners = Shelf(self.base_fn.__name__, options).winners
        self.shortlisted = shortlist(self, _offer(self), winners, is_served=options.kernels is not None)
        for key in [key for key, config in self.cache.items() if config not in self.shortlisted]:
            del self.cache[key]
        return list(self.shortlisted)


def take_over(options: Mapping[str, Any]) -> None:
    _defaults.clear()
    _defaults.update(options)
    _TritonsAutotuner.run = _run


def _names(autotuner: Any) -> dict[str, None]:
    """The kernel's parameters, in order and quick to look up."""
    autotuner.autosched_names = dict.fromkeys(autotuner.arg_names)
    return autotuner.autosched_names


def _settings(autotuner: Any) -> Settings:
    return Settings.parse({**_defaults, **getattr(autotuner, "autosched_options", {})})


def _offer(autotuner: Any) -> Offer:
    configs = vars(autotuner).get("configs") or autotuner.listed
    return Listed(configs) if configs else autotuner.knobs


def _declared(autotuner: Any) -> Offer:
    """As before our own shortening of the list, though not before the user's."""
    if vars(autotuner).get("configs") != getattr(autotuner, "shortlisted", None):
        return _offer(autotuner)
    return Listed(autotuner.listed) if autotuner.listed else autotuner.knobs


def _first_launch(autotuner: Any, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _one_at_a_time, torch.inference_mode(False), torch.no_grad():
        if key in autotuner.cache:
            return autotuner.cache[key]
        call = Call(autotuner, args, kwargs)
        offer = _offer(autotuner).pruned_for(call)
        if kwargs.get("warmup") or call.is_empty(offer.first):  # nothing runs, so there is nothing to check or time
            return offer.first
        config, is_final = offer.first, True
        if offer.size > 1:
            config, is_final = Chooser(call, offer, _declared(autotuner), _settings(autotuner)).choose(key)
    autotuner.pre_hook(call.named(config), reset_only=True)
    if is_final:
        autotuner.cache[key] = config
    return config
