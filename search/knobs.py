"""The schedule search over any set of knobs: a config stands in for a candidate, and each knob for a decision."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import gcd, inf, isfinite, log2, prod
from numbers import Integral, Real
from typing import Any

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.schedule.instruction import ExprRV, Instruction, instruction_kind
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.cost_model import KNOBS, LightGbmModel
from torch_autosched.search.space.mutators import MutateCategorical
from torch_autosched.search.strategy.evolutionary import EvolutionarySearch

_OPTIMISM = 3.0  # more than for schedules, where an estimate already knows where to look
_ODD_SIZE = -0.5  # a hunch of the log speed, for each size that could be a power of two and is none
_LEAST_SIZE = 32  # a knob that stays below this is more likely a count
_MOST_DRAWS = 1 << 20  # configs that are offered to `allowed` in search of any that it accepts

Config = dict[str, Any]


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
    space: Any = _KnobSpace(knobs, allowed, int(seed))
    strategy, model = EvolutionarySearch(optimism=_OPTIMISM), LightGbmModel(int(seed))
    strategy.initialize(space)
    strategy.pre_tuning(int(trials), 1, [space], cost_model=model)
    history: list[tuple[Config, float]] = []
    failure: Exception | None = None
    points: list[Any] | None
    while points := strategy.generate_measure_candidates():
        for point in points:
            try:
                cost = measure(dict(point.config))
            except Exception as error:
                cost, failure = inf, error
            history.append((point.config, _as_cost(cost)))
            point.is_measured = True
        results = [Measurement(cost if cost < inf else None, 0.0) for _, cost in history[-len(points) :]]
        model.update(space, points, results)
        strategy.notify_runner_results(points, results)
    if not history:
        raise AutoschedError(f"allowed accepts none of the {min(space.size, _MOST_DRAWS):,} configs that it was given")
    config, cost = min(history, key=lambda trial: trial[1])
    if cost == inf:
        cause = f"the last to raise gave {failure!r}" if failure else "each cost inf or NaN"
        raise AutoschedError(f"all {len(history)} trials failed: {cause}") from failure
    return KnobResult(config, cost, history)


def _as_cost(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise AutoschedError(f"measure must return a number, not {value!r}")
    return float(value) if isfinite(value) else inf


@dataclass(eq=False)
class _Point:
    """What the strategy and the cost model use of a `Candidate`."""

    config: Config
    trace: Trace
    fingerprint: tuple[int, ...]
    features: list[float]
    is_measured: bool = False
    resources = ()


class _KnobSpace:
    """What they use of a `TuneContext`, of its task, and of a design space."""

    identity = "knobs", KNOBS
    seed_traces = ()
    mutators = (MutateCategorical(),)

    def __init__(self, knobs: Mapping[str, Iterable[Any]], allowed: Callable[[Config], bool] | None, seed: int) -> None:
        if not isinstance(knobs, Mapping) or not knobs:
            raise AutoschedError(f"knobs must be a dict from each name to a list of its values, not {knobs!r}")
        self._values = {name: _distinct(name, values) for name, values in knobs.items()}
        self._features = [_encoded(values) for values in self._values.values()]
        self._hunches = [_hunches(values) for values in self._values.values()]
        self._allowed = allowed
        self._points: dict[tuple[int, ...], _Point | None] = {}
        self._counts = [len(values) for values in self._values.values()]
        self._draws = self._unmeasured()
        self.task, self.rng, self.size = self, random.Random(seed), prod(self._counts)
        kind = instruction_kind("sample_categorical")
        self.trace = Trace(Instruction(kind, [], {"candidates": list(range(n))}, None, ExprRV()) for n in self._counts)

    def replay(self, trace: Trace, resample: bool = False) -> _Point | None:
        """The design space's own trace arrives empty, as nothing uses its samples. It stands for any config."""
        positions = tuple(step.decision for step in trace)
        return next(self._draws, None) if resample or not positions else self._point(positions)

    def is_worth_measuring(self, point: _Point) -> bool:
        return True

    def _point(self, positions: tuple[int, ...]) -> _Point | None:
        if positions not in self._points:
            config = {name: values[n] for (name, values), n in zip(self._values.items(), positions)}
            if self._allowed and not self._allowed(dict(config)):
                return None
            hunch = sum(hunches[n] for hunches, n in zip(self._hunches, positions))
            features = [hunch, *(x for encoded, n in zip(self._features, positions) for x in encoded[n])]
            trace = self.trace.with_decisions(dict(enumerate(positions)))
            self._points[positions] = _Point(config, trace, positions, features)
        return self._points[positions]

    def _unmeasured(self) -> Iterator[_Point]:
        """Round and round the allowed configs in a scattered order, until all are measured."""
        start = self.rng.randrange(self.size)
        step = next(n for n in count(self.rng.randrange(self.size)) if gcd(n, self.size) == 1)
        numbers = ((start + turn * step) % self.size for turn in range(min(self.size, _MOST_DRAWS)))
        waiting: Iterable[_Point] = filter(None, (self._point(self._digits(number)) for number in numbers))
        while waiting:
            earlier, waiting = waiting, (left := [])
            for point in (point for point in earlier if not point.is_measured):
                left.append(point)
                yield point

    def _digits(self, number: int) -> tuple[int, ...]:
        digits = []
        for base in self._counts:
            number, digit = divmod(number, base)
            digits.append(digit)
        return tuple(digits)


def _distinct(name: str, values: Iterable[Any]) -> list[Any]:
    """Numbers are sorted, since a mutation favours neighbours."""
    kept: list[Any] = []
    if isinstance(values, Iterable) and not isinstance(values, (str, bytes)):
        for value in values:
            if value not in kept:
                kept.append(value)
    if not kept:
        raise AutoschedError(f"knob {name!r} needs a list of at least one value, not {values!r}")
    return sorted(kept) if _are_numbers(kept) else kept


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Real) and isfinite(value) for value in values)


def _hunches(values: Sequence[Any]) -> list[float]:
    are_sizes = all(isinstance(value, Integral) for value in values) and min(values) > 0 and max(values) >= _LEAST_SIZE
    return [_ODD_SIZE if are_sizes and value & (value - 1) else 0.0 for value in values]


def _encoded(values: Sequence[Any]) -> list[list[float]]:
    """Each value as features. Hardware likes powers of two, so a size also shows its odd part."""
    if not _are_numbers(values):
        return [[float(row == column) for column in range(len(values))] for row in range(len(values))]
    if min(values) <= 0:
        return [[float(value)] for value in values]
    return [[log2(n), log2(int(n) // (int(n) & -int(n))) if isinstance(n, Integral) else 0.0] for n in values]
