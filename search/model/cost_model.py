"""The cost model's protocol, and the LightGBM one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.analytic import estimate_us
from torch_autosched.search.model.features import compiled_features, features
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
        self._boosters: dict[tuple[str, bool], Any] = {}  # by target, and whether it sees what the compiler said
        self._features: WeakKeyDictionary[Candidate, list[float]] = WeakKeyDictionary()

    def _row(self, candidate: Candidate) -> list[float]:
        if candidate not in self._features:
            self._features[candidate] = features(candidate.schedule.mod)
        return self._features[candidate] + compiled_features(candidate.resources)

    def update(self, task: Task, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        samples = self._samples.setdefault(task.target.key, {}).setdefault(task.key, [])
        samples += [(self._row(c), 1 / r.time_us if r.time_us else 0.0) for c, r in zip(candidates, results)]
        for is_built in (False, True):
            self._boosters.pop((task.target.key, is_built), None)

    def predict(self, task: Task, candidates: Sequence[Candidate]) -> Sequence[float]:
        kind = task.target.key, 2 * sum(bool(candidate.resources) for candidate in candidates) > len(candidates)
        if kind not in self._boosters:
            self._boosters[kind] = self._train(*kind)
        if self._boosters[kind] is None or not candidates:
            is_gpu = task.target.kind == "cuda"
            return [1 / estimate_us(candidate.schedule.mod) if is_gpu else 0.0 for candidate in candidates]
        rows = _matrix([self._row(candidate) for candidate in candidates], kind[1])
        return self._boosters[kind].predict(rows, num_threads=1).tolist()

    def _train(self, target: str, is_built: bool) -> Any:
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
        data = lightgbm.Dataset(_matrix(rows, is_built), label, weight=0.2 + label)
        return lightgbm.train({**_PARAMETERS, "seed": self._seed}, data, _TREES)


def _matrix(rows: Sequence[Sequence[float]], is_built: bool) -> Any:
    return np.array(rows, dtype=np.float32)[:, : None if is_built else -len(compiled_features(()))]
