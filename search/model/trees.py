"""LightGBM trees that correct the logarithm of a speed, learnt across tasks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

_SLOWEST = 0.1  # of a task's best speed: how much slower still is of no interest
_FEWEST_FAILURES = 8
_OUTLIER = 0.25  # an error past this pulls no harder, as it may be a measurement's
_PARAMETERS = {
    "min_data_in_leaf": 5,
    "min_sum_hessian_in_leaf": 1e-3,  # with 0, LightGBM may pick a split with an empty side, and then raises
    "max_bin": 63,
    "feature_fraction": 0.5,  # and not `extra_trees`, which never parts a feature's two highest values
    "num_threads": 1,  # more would compete with the runner, and hang a process that later forks
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class Samples(NamedTuple):
    """Of one task: a row of features and a time for each candidate. A failure's time is infinite."""

    rows: Array
    times: Array

    @property
    def working(self) -> Samples:
        return Samples(self.rows[self.times < np.inf], self.times[self.times < np.inf])


def train(tasks: Iterable[Samples], base: Callable[[Array], Array], settings: Mapping[str, Any]) -> Any:
    """A booster whose predictions, added to `base(rows)`, are each task's log speeds up to a constant of its own."""
    import lightgbm

    useful = [task.working for task in tasks if 0 < task.times.min() < np.inf]
    rows = np.concatenate([task.rows for task in useful])
    speeds = np.concatenate([np.maximum(task.times.min() / task.times, _SLOWEST) for task in useful])
    owners = np.repeat(range(len(useful)), [len(task.times) for task in useful])
    labels = np.log(speeds)

    def within_tasks(scores: Array, _: object) -> tuple[Array, Array]:
        errors = scores - labels
        errors -= (np.bincount(owners, speeds * errors) / np.bincount(owners, speeds))[owners]
        weights = np.exp(np.minimum(labels + errors.clip(0), 0))  # what is fast, or is taken for fast, gets picked
        return weights * errors.clip(-_OUTLIER, _OUTLIER), weights

    data = lightgbm.Dataset(rows, labels, init_score=base(rows), params={"feature_pre_filter": False})
    return _trained(data, {**settings, "objective": within_tasks})


def train_on_failures(tasks: Sequence[Samples], settings: Mapping[str, Any]) -> Any:
    """A booster whose predictions are the log odds that a candidate works. None without enough of both kinds."""
    import lightgbm

    has_worked = np.concatenate([task.times < np.inf for task in tasks])
    if min(has_worked.sum(), (~has_worked).sum()) < _FEWEST_FAILURES:
        return None
    data = lightgbm.Dataset(np.concatenate([task.rows for task in tasks]), has_worked)
    return _trained(data, {**settings, "objective": "binary"})


def _trained(data: Any, settings: Mapping[str, Any]) -> Any:
    """None if LightGBM fails one of its own checks, which no setting rules out. The other layers then rank."""
    import lightgbm

    try:
        return lightgbm.train({**_PARAMETERS, **settings}, data)
    except lightgbm.basic.LightGBMError as error:
        warnings.warn(f"the search goes on without new trees, as LightGBM raised: {error}", stacklevel=1)
        return None


def corrections(booster: Any, rows: Array) -> Array:
    return booster.predict(rows[:, : booster.num_feature()].copy(), raw_score=True, num_threads=1)
