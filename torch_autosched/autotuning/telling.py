"""What the user, and those who listen to Triton's autotuner, are told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import triton

from torch_autosched.autotuning.identity import jitted_in
from torch_autosched.autotuning.nearness import distance
from torch_autosched.autotuning.settings import warn
from torch_autosched.choices import ConfigChoice
from torch_autosched.log import LOGGER
from torch_autosched.reporting.configs import config_text
from torch_autosched.search.store.configs import ConfigWinner, KernelCase

HARMFUL = (
    "wrong result",
    "run failed",
)  # how those errors begin. Long lists are expected to have some that do not fit.
_MOST_SHOWN = 8

Rejections = Sequence[tuple[Mapping[str, Any], str]]


def listing(rejected: Rejections) -> str:
    lines = [f"\n  {config_text(config)}: {reason}" for config, reason in rejected[:_MOST_SHOWN]]
    return "".join(lines) + f"\n  and {len(rejected) - _MOST_SHOWN} more" * (len(rejected) > _MOST_SHOWN)


def tell_of_rejections(case: KernelCase, rejected: Rejections, is_tied: bool, overrun: str | None) -> None:
    for config, reason in rejected:
        LOGGER.debug("%s with %s: %s", case.label, config_text(config), reason)
    if harmful := [(config, reason) for config, reason in rejected if reason.startswith(HARMFUL)]:
        advice = "\nNo result has a majority: give a reference, or name a workspace in unchecked" * is_tied
        warn(f"rejected {len(harmful)} of the configs of {case.label}:{listing(harmful)}{advice}")
    if overrun:
        warn(f"every config of {case.label} that works writes outside {overrun}")


def tell_triton(autotuner: Any, key: tuple[Any, ...], config: Any, choice: ConfigChoice, seconds: float) -> None:
    if choice.trials:
        autotuner.bench_time = seconds
    if listener := getattr(triton.knobs.autotuning, "listener", None):  # from Triton 3.8 on
        outcome = {"best_config": config, "configs_timings": autotuner.configs_timings, "cache_hit": not choice.trials}
        listener(fn=jitted_in(autotuner.fn), key=key, duration=seconds if choice.trials else None, **outcome)


def why_missing(case: KernelCase, winners: Sequence[ConfigWinner]) -> str:
    """From those of the kernel's name."""
    if not winners:
        return "it has no kernel of that name"
    alike = [winner.case for winner in winners if winner.case.source == case.source]
    if not alike:
        return "the kernel, or something that it calls, has been edited since"
    if case in alike:
        return "its winner is no longer among the configs"
    if elsewhere := next((other for other in alike if other.key == case.key), None):
        return f"it was tuned on {elsewhere.target}, and this is {case.target}"
    nearest = min(alike, key=lambda other: distance(case, other))
    return "it was tuned for other types" if nearest.label == case.label else f"its nearest key is {nearest.label}"
