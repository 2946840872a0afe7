"""The cost model's protocol, and the LightGBM one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.features import features
from torch_autosched.search.task import Task

_FEWEST_SAMPLES = 4
_TREES = 60
_PARAMETERS = {
    "objective": "l2",
    "learning_rate": 0.12,
    "num_leaves": 15,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "max_bin": 63,
    "extra_trees": True,
    "feature_fraction": 0.7,
    "num_threads": 1,  # more would compete with the runner, and hang a process that later forks
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class CostModel(Protocol):
    def update(self, task: Task, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        """Learn from measurements, failed ones included."""

    def predict(self, task: Task, candidates: Sequence[Candidate]) -> Sequence[float]:
        """A score for each candidate: the higher, the faster it is expected to be."""


class LightGbmModel:
    """Predicts a task's best time divided by a candidate's. Tasks share what is learnt; targets never do."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._samples: dict[str, dict[str, list[tuple[list[float], float]]]] = {}  # by target, then task
        self._boosters: dict[str, Any] = {}
        self._features: WeakKeyDictionary[Candidate, list[float]] = WeakKeyDictionary()

    def _row(self, candidate: Candidate) -> list[float]:
        if candidate not in self._features:
            self._features[candidate] = features(candidate.schedule.mod)
        return self._features[candidate]

    def update(self, task: Task, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        samples = self._samples.setdefault(task.target.key, {}).setdefault(task.key, [])
        samples += [(self._row(c), 1 / r.time_us if r.time_us else 0.0) for c, r in zip(candidates, results)]
        self._boosters.pop(task.target.key, None)

    def predict(self, task: Task, candidates: Sequence[Candidate]) -> Sequence[float]:
        target = task.target.key
        if target not in self._boosters:
            self._boosters[target] = self._train(target)
        if self._boosters[target] is None or not candidates:
            return [0.0] * len(candidates)
        rows = np.array([self._row(candidate) for candidate in candidates], dtype=np.float32)
        return self._boosters[target].predict(rows, num_threads=1).tolist()

    def _train(self, target: str) -> Any:
        rows, labels = [], []
        for samples in self._samples.get(target, {}).values():
            fastest = max((speed for _, speed in samples), default=0)
            if fastest and len(samples) > 1:
                rows += [row for row, _ in samples]
                labels += [speed / fastest for _, speed in samples]
        if len(rows) < _FEWEST_SAMPLES:
            return None
        import lightgbm

        # Errors matter most among the fast candidates, which are the ones that get picked.
        label = np.array(labels)
        data = lightgbm.Dataset(np.array(rows, dtype=np.float32), label, weight=0.2 + label)
        return lightgbm.train({**_PARAMETERS, "seed": self._seed}, data, _TREES)
