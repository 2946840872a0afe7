"""Configs to go on with where nothing is measured or checked."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import inf
from typing import Any

import triton

from torch_autosched.autotuning.call import Call, target_of
from torch_autosched.autotuning.identity import digest, jitted_in, whole_source
from torch_autosched.autotuning.nearness import distance
from torch_autosched.autotuning.offer import FEW, Description, Offer
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.store.configs import ConfigWinner, KernelCase

_SHORTLIST = 16


def guess(call: Call, case: KernelCase, offer: Offer, winners: Sequence[ConfigWinner], target: Target) -> Any:
    """The nearest winner that fits this GPU, or else the first config that does. Any that did harm come last."""
    near = sorted((w for w in winners if distance(case, w.case) < inf), key=lambda w: distance(case, w.case))
    configs = _found(offer, [winner.config for winner in near]) + offer.some(FEW)
    harmful = _harmful(offer, [winner for winner in near if winner.case.source == case.source])
    ranked = sorted(dict.fromkeys(configs), key=lambda config: config in harmful)
    return next((config for config in ranked if _fits(call, config, target)), offer.first)


def shortlist(autotuner: Any, offer: Offer, winners: Sequence[ConfigWinner], is_served: bool) -> list[Any]:
    """For a compiler that would time them all, and check none."""
    here = digest(whole_source(jitted_in(autotuner.fn))), target_of(autotuner.fn).key
    winners = [winner for winner in winners if (winner.case.source, winner.case.target) == here]
    harmful = _harmful(offer, winners)
    proven = [*autotuner.cache.values(), *_found(offer, [winner.config for winner in winners])]
    every = autotuner.listed or [*proven, *offer.some(_SHORTLIST)]
    choices = [proven, every] if is_served and not (autotuner.early_config_prune or autotuner.perf_model) else [every]
    harmless = ([config for config in configs if config not in harmful] for configs in choices)
    return list(dict.fromkeys(next(filter(None, harmless), every)))


def _found(offer: Offer, descriptions: Iterable[Description]) -> list[Any]:
    return [config for config in map(offer.find, descriptions) if config is not None]


def _harmful(offer: Offer, winners: Iterable[ConfigWinner]) -> list[Any]:
    return _found(offer, (description for winner in winners for description in winner.harmful))


def _fits(call: Call, config: Any, target: Target) -> bool:
    if target.is_emulated or config.pre_hook:  # it would write to the caller's tensors
        return True
    with suppress(triton.TritonError):
        return bool(call.compiled(config).metadata.shared <= gpu_of(target).shared_bytes)
    return False
