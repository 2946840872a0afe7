"""Configs, in the form that the strategy and the cost model expect of schedules."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import gcd, isfinite, log2, prod
from numbers import Integral, Real
from typing import Any

from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.schedule.instruction import ExprRV, Instruction, instruction_kind
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.model.cost_model import KNOBS
from torch_autosched.search.space.mutators import MutateCategorical

_ODD_SIZE = -0.5  # a hunch of the log speed, for each size that could be a power of two and is none
_LEAST_SIZE = 32  # a knob that stays below this is more likely a count
MOST_DRAWS = 1 << 20  # configs that are offered to `allowed` in search of any that it accepts

Config = dict[str, Any]


@dataclass(eq=False)
class Point:
    """What the strategy and the cost model use of a `Candidate`."""

    config: Config
    trace: Trace
    fingerprint: tuple[int, ...]
    features: list[float]
    is_measured: bool = False
    resources: Sequence[Resources] = ()


class KnobSpace:
    """What they use of a `TuneContext`, of its task, and of a design space."""

    identity = "knobs", KNOBS
    seed_traces = ()
    mutators = (MutateCategorical(),)

    def __init__(self, knobs: Mapping[str, Iterable[Any]], allowed: Callable[[Config], bool] | None, seed: int) -> None:
        if not isinstance(knobs, Mapping) or not knobs:
            raise AutoschedError(f"knobs must be a dict from each name to a list of its values, not {knobs!r}")
        self._values = {name: distinct(name, values) for name, values in knobs.items()}
        self._features = [_encoded(values) for values in self._values.values()]
        self._hunches = [_hunches(values) for values in self._values.values()]
        self._allowed = allowed
        self._listed: list[tuple[int, ...]] | None = None
        self.hunch: Callable[[Config], float] | None = None  # of the log speed, if anything is known of it
        self._points: dict[tuple[int, ...], Point | None] = {}
        self._counts = [len(values) for values in self._values.values()]
        self._draws = self._unmeasured()
        self.task, self.rng, self.size = self, random.Random(seed), prod(self._counts)
        kind = instruction_kind("sample_categorical")
        self.trace = Trace(Instruction(kind, [], {"candidates": list(range(n))}, None, ExprRV()) for n in self._counts)

    @staticmethod
    def of_list(configs: Sequence[Config], seed: int) -> KnobSpace:
        """They all have the same knobs, and may be very few of those knobs' combinations."""
        listed = dict.fromkeys(tuple(config.values()) for config in configs)
        knobs = dict(zip(configs[0], map(dict.fromkeys, zip(*listed))))
        space = KnobSpace(knobs, lambda config: tuple(config.values()) in listed, seed)
        places = [{value: n for n, value in enumerate(values)} for values in space._values.values()]
        space._listed = [tuple(place[value] for place, value in zip(places, config)) for config in listed]
        space.size = len(listed)
        return space

    def point_of(self, config: Config) -> Point | None:
        """None if it is not among these."""
        if any(config.get(name) not in values for name, values in self._values.items()):
            return None
        return self._point(tuple(values.index(config.get(name)) for name, values in self._values.items()))

    def replay(self, trace: Trace, resample: bool = False) -> Point | None:
        """The design space's own trace arrives empty, as nothing uses its samples. It stands for any config."""
        positions = tuple(step.decision for step in trace)
        return next(self._draws, None) if resample or not positions else self._point(positions)

    def is_worth_measuring(self, point: Point) -> bool:
        return True

    def _point(self, positions: tuple[int, ...]) -> Point | None:
        if positions not in self._points:
            config = {name: values[n] for (name, values), n in zip(self._values.items(), positions)}
            if self._allowed and not self._allowed(dict(config)):
                return None
            hunch = sum(hunches[n] for hunches, n in zip(self._hunches, positions))
            hunch = self.hunch(config) if self.hunch else hunch
            features = [hunch, *(x for encoded, n in zip(self._features, positions) for x in encoded[n])]
            trace = self.trace.with_decisions(dict(enumerate(positions)))
            self._points[positions] = Point(config, trace, positions, features)
        return self._points[positions]

    def _unmeasured(self) -> Iterator[Point]:
        """Round and round the allowed configs in a scattered order, until all are measured."""
        start = self.rng.randrange(self.size)
        step = next(n for n in count(self.rng.randrange(self.size)) if gcd(n, self.size) == 1)
        numbers = ((start + turn * step) % self.size for turn in range(min(self.size, MOST_DRAWS)))
        waiting: Iterable[Point] = filter(None, map(self._point, map(self._positions, numbers)))
        while waiting:
            earlier, waiting = waiting, (left := [])
            for point in (point for point in earlier if not point.is_measured):
                left.append(point)
                yield point

    def _positions(self, number: int) -> tuple[int, ...]:
        if self._listed is not None:
            return self._listed[number]
        digits = []
        for base in self._counts:
            number, digit = divmod(number, base)
            digits.append(digit)
        return tuple(digits)


def distinct(name: str, values: Iterable[Any]) -> list[Any]:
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
