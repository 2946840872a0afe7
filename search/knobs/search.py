"""Ask for configs, and say what they cost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, cast

from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.search.knobs.space import Config, KnobSpace, Point
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.cost_model import LightGbmModel
from torch_autosched.search.strategy.evolutionary import EvolutionarySearch

_OPTIMISM = 3.0  # more than for schedules, where an estimate already knows where to look


class KnobSearch:
    """No config is proposed twice."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        self._space: Any = space
        self._strategy = cast(Any, EvolutionarySearch(optimism=_OPTIMISM))
        self._model: Any = LightGbmModel(seed)
        self._strategy.initialize(self._space)
        self._strategy.pre_tuning(space.size, 1, [self._space], cost_model=self._model)

    def propose(self, count: int) -> list[Point]:
        with collector_paused():
            return self._strategy.propose(count)

    def take(self, configs: Iterable[Config], count: int) -> list[Point]:
        """The first of the caller's own proposals that are in the space, and new."""
        return self._strategy.take_new(map(self._space.point_of, configs), count)

    def runners_up(self) -> list[Point]:
        """Of the last proposal, and so the likeliest next ones."""
        return [point for point in self._strategy.runners_up if not point.is_measured]

    def learn(self, point: Point, cost: float, resources: Sequence[Resources] = ()) -> None:
        """A failed trial costs `inf`."""
        point.is_measured, point.resources = True, resources
        results = [Measurement(cost if cost < inf else None, 0.0)]
        self._model.update(self._space, [point], results)
        self._strategy.notify_runner_results([point], results)
