"""`tune_knobs`: the search with a function of the user's in the place of a runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import inf, isfinite
from numbers import Integral
from typing import Any

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.search.knobs.search import KnobSearch
from torch_autosched.search.knobs.space import MOST_DRAWS, Config, KnobSpace


@dataclass(frozen=True)
class KnobResult:
    """`history` holds each trial's config and cost, in order. A failed one costs `inf`."""

    config: Config
    cost: float
    history: list[tuple[Config, float]]


def tune_knobs(
    knobs: Mapping[str, Iterable[Any]],
    measure: Callable[[Config], float],
    trials: int = 64,
    seed: int = 0,
    allowed: Callable[[Config], bool] | None = None,
) -> KnobResult:
    """Find the config, one value for each knob, for which `measure` returns the least.

    `measure` runs in this process, at most `trials` times and never twice for one config. An exception, `inf` or NaN
    is a failed trial. `allowed` excludes configs for free.
    """
    if not isinstance(trials, Integral) or trials < 1 or not isinstance(seed, Integral):
        raise AutoschedError(f"trials must be an integer, 1 or more, and seed an integer; not {trials!r} and {seed!r}")
    if not callable(measure) or not (allowed is None or callable(allowed)):
        raise AutoschedError("measure and allowed must be functions of a config")
    space = KnobSpace(knobs, allowed, int(seed))
    search = KnobSearch(space, int(seed))
    history: list[tuple[Config, float]] = []
    failure: Exception | None = None
    while len(history) < trials and (points := search.propose(1)):
        try:
            cost = measure(dict(points[0].config))
        except Exception as error:
            cost, failure = inf, error
        history.append((points[0].config, _as_cost(cost)))
        search.learn(points[0], history[-1][1])
    if not history:
        raise AutoschedError(f"allowed accepts none of the {min(space.size, MOST_DRAWS):,} configs that it was given")
    config, cost = min(history, key=lambda trial: trial[1])
    if cost == inf:
        cause = f"the last to raise gave {failure!r}" if failure else "each cost inf or NaN"
        raise AutoschedError(f"all {len(history)} trials failed: {cause}") from failure
    return KnobResult(config, cost, history)


def _as_cost(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise AutoschedError(f"measure must return a number, not {value!r}")
    return float(value) if isfinite(value) else inf
