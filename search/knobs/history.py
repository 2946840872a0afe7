"""What a kernel's trials under other circumstances say about its configs here: other sizes, hardware or source."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from math import inf, log2
from typing import Any, NamedTuple

import numpy as np

from torch_autosched.search.knobs.space import Config
from torch_autosched.search.model.trees import Samples, corrections, train

_MOST_TRIALS = 8192  # to learn from, over all searches
_MOST_SEARCHES = 64
_SETTINGS = {"num_iterations": 100, "learning_rate": 0.2, "num_leaves": 31, "feature_fraction": 0.8}
_FEWEST_FOR_TREES = 12
_TRUST = 0.5  # the share of a difference in log speed that is expected to hold here too
_FAILED = 10.0  # a failure counts as this many times the best time


class Search(NamedTuple):
    """An earlier one. `distance` is 0 for the same circumstances, and grows by 1 as a size doubles."""

    distance: float
    circumstances: Mapping[str, Any]
    trials: Sequence[tuple[Config, float]]  # with their times, which are `inf` for failures


class History:
    def __init__(self, searches: Sequence[Search], circumstances: Mapping[str, Any], seed: int) -> None:
        useful = [search for search in searches if any(time < inf for _, time in search.trials)]
        self.searches = sorted(useful, key=lambda search: search.distance)[:_MOST_SEARCHES]
        self._here = circumstances
        self._knobs = sorted({name for search in self.searches for name in search.trials[0][0]})
        self._categories: dict[Any, int] = {}
        self._trees = self._trained(seed) if sum(len(s.trials) for s in self.searches) >= _FEWEST_FOR_TREES else None

    @property
    def has_trees(self) -> bool:
        return self._trees is not None

    def log_speed(self, config: Config) -> float:
        """Up to a constant."""
        return _TRUST * float(corrections(self._trees, np.array([self._row(config, self._here)]))[0])

    def winners(self) -> Iterator[Config]:
        """Of each search, the nearest first; then each one's runner-up, and so on."""
        ranked = [sorted((t for t in s.trials if t[1] < inf), key=lambda trial: trial[1]) for s in self.searches]
        for place in range(max(map(len, ranked), default=0)):
            yield from (trials[place][0] for trials in ranked if place < len(trials))

    def _trained(self, seed: int) -> Any:
        tasks, share, rng = [], _MOST_TRIALS // len(self.searches), random.Random(seed)
        for search in self.searches:
            trials = sorted(search.trials, key=lambda trial: trial[1])
            if len(trials) > share:
                trials = trials[: share // 2] + rng.sample(trials[share // 2 :], share // 2)
            rows = np.array([self._row(config, search.circumstances) for config, _ in trials])
            tasks.append(Samples(rows, np.minimum([time for _, time in trials], _FAILED * trials[0][1])))
        return train(tasks, lambda rows: np.zeros(len(rows)), {**_SETTINGS, "seed": seed})

    def _row(self, config: Config, circumstances: Mapping[str, Any]) -> list[float]:
        values = [*(config.get(name) for name in self._knobs), *(circumstances.get(name) for name in self._here)]
        volume = sum(log2(value) for value in values[: len(self._knobs)] if isinstance(value, int) and value > 0)
        return [volume, *map(self._number, values)]

    def _number(self, value: Any) -> float:
        if isinstance(value, int | float):
            return float(value)
        return self._categories.setdefault(value, -1 - len(self._categories))
