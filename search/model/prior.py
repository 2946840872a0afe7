"""What is known before anything is measured: the analytic estimate, corrected by packaged trees where there are any."""

from __future__ import annotations

import gzip
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from torch_autosched.lowering.backends.registry import BACKENDS
from torch_autosched.lowering.ir.target import kind_of
from torch_autosched.search.model.trees import Array, Samples, corrections, train
from torch_autosched.search.targets.features import FEATURE_SET
from torch_autosched.search.targets.registry import TUNERS

_SETTINGS = {"num_iterations": 500, "learning_rate": 0.06, "num_leaves": 31, "feature_fraction_bynode": 0.3, "seed": 0}
_TRUST = 0.5  # in the analytic estimate, where there are measurements to go by


def prior_name(target_key: str) -> str | None:
    """The prior that predicts the times measured on a target. None does an emulator's, or those of `tune_knobs`."""
    kind = kind_of(target_key)
    return TUNERS[kind].prior_name(target_key) if kind in TUNERS and not BACKENDS[kind].emulator else None


def prior_path(name: str) -> Path:
    return Path(__file__).with_name("priors") / f"{name}-{FEATURE_SET}.txt.gz"


@cache
def packaged_trees(name: str | None) -> Any:
    if name is None or not prior_path(name).exists():
        return None
    import lightgbm

    return lightgbm.Booster(model_str=gzip.decompress(prior_path(name).read_bytes()).decode())


def log_speeds(name: str | None, rows: Array) -> Array:
    """Comparable among the candidates of one task."""
    if trees := packaged_trees(name):
        return predicted(trees, rows)
    return rows[:, 0] if name else np.zeros(len(rows))


def predicted(trees: Any, rows: Array) -> Array:
    return _TRUST * rows[:, 0] + corrections(trees, rows)


def train_prior(tasks: Iterable[Samples]) -> Any:
    return train(tasks, lambda rows: _TRUST * rows[:, 0], _SETTINGS)
