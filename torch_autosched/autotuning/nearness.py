"""How much a kernel's winner in one case says about another."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from math import inf, log2
from typing import Any

from torch_autosched.lowering.ir.target import is_simulated, kind_of
from torch_autosched.search.knobs.history import History, Search
from torch_autosched.search.store.configs import ConfigTrial, KernelCase

# Each counts as so many doublings of one size.
_ANOTHER_SOURCE, _ANOTHER_VALUE, _ANOTHER_TARGET = 0.5, 3.0, 4.0


def distance(here: KernelCase, there: KernelCase) -> float:
    """Infinite for interpreted or invented times, where these are real."""
    if kind_of(here.target) != kind_of(there.target) or is_simulated(there.target) > is_simulated(here.target):
        return inf
    ours, theirs = json.loads(here.key), json.loads(there.key)
    apart = sum(_between(ours.get(name), theirs.get(name)) for name in ours.keys() | theirs.keys())
    return apart + _ANOTHER_SOURCE * (here.source != there.source) + _ANOTHER_TARGET * (here.target != there.target)


def history_for(here: KernelCase, trials: Iterable[ConfigTrial], seed: int) -> History:
    by_case = defaultdict(list)
    for trial in trials:
        by_case[trial.case].append((dict(trial.config), trial.time_us or inf))
    searches = [Search(distance(here, case), _circumstances(case), found) for case, found in by_case.items()]
    return History([search for search in searches if search.distance < inf], _circumstances(here), seed)


def _between(ours: Any, theirs: Any) -> float:
    if all(type(value) in (int, float) and value > 0 for value in (ours, theirs)):
        return abs(log2(ours / theirs))
    return _ANOTHER_VALUE * (ours != theirs)


def _circumstances(case: KernelCase) -> dict[str, Any]:
    return json.loads(case.key) | {".source": case.source, ".target": case.target}
