import math
import random

import numpy as np
import pytest

import torch_autosched as tas

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
KNOBS = {"x": SIZES, "y": SIZES, "z": SIZES, "order": ["rows", "columns", None], "flag": [False, True]}


def bowl(config):
    distance = sum((math.log2(config[name]) - best) ** 2 for name, best in zip("xyz", (5, 1, 3)))
    return 1 + distance / 4 + (config["order"] != "columns") + 0.5 * config["flag"]


def test_it_finds_what_random_search_does_not():
    found = [tas.tune_knobs(KNOBS, bowl, trials=48, seed=seed) for seed in range(3)]
    rng = random.Random(0)
    by_chance = [min(bowl({k: rng.choice(v) for k, v in KNOBS.items()}) for _ in range(48)) for _ in range(20)]
    assert max(result.cost for result in found) <= 1.25 < np.mean(by_chance)
    assert all(result.cost == bowl(result.config) for result in found)


def test_trials_are_distinct_allowed_counted_and_seeded():
    def run(seed):
        seen = []
        allowed = lambda config: config["x"] * config["y"] <= 64  # noqa: E731
        result = tas.tune_knobs(KNOBS, lambda config: seen.append(dict(config)) or bowl(config), 21, seed, allowed)
        assert [config for config, _ in result.history] == seen and all(map(allowed, seen))
        return [tuple(config.values()) for config in seen]

    assert len(set(run(0))) == 21 and run(0) == run(0) != run(1)


def test_a_small_space_is_used_up():
    result = tas.tune_knobs({"a": [3, 1, 2, 1], "b": [[0], [1]]}, lambda c: c["a"] + c["b"][0], trials=100)
    assert len(result.history) == 6 and (result.config, result.cost) == ({"a": 1, "b": [0]}, 1)


def test_a_needle_of_allowed_configs_is_found():
    knobs = {name: range(10) for name in "abcd"}
    result = tas.tune_knobs(knobs, lambda c: 1.0, allowed=lambda c: list(c.values()) == [3, 1, 4, 1])
    assert [list(config.values()) for config, _ in result.history] == [[3, 1, 4, 1]]


@pytest.mark.parametrize("shift", [0, -1, -100])
def test_costs_of_any_sign(shift):
    assert tas.tune_knobs(KNOBS, lambda config: bowl(config) + shift, trials=64).cost <= 1.25 + shift


def test_failures_cost_one_trial_each():
    def measure(config):
        config.clear() if (x := config["x"]) == 8 else None
        return 1 / 0 if x == 1 else {2: math.inf, 4: math.nan}.get(x, x)

    result = tas.tune_knobs({"x": SIZES}, measure)
    assert (result.config, result.cost) == ({"x": 8}, 8)
    assert sum(cost == math.inf for _, cost in result.history) == 3


def test_the_best_is_found_on_the_edge_of_what_works():
    def measure(config):
        x, y, z = (math.log2(config[name]) for name in "xyz")
        return math.inf if x + y + z > 10 else 2 ** (-(x + y + z) / 3) * (1 + (x - 5) ** 2 / 20 + (y - 3) ** 2 / 20)

    knobs = dict.fromkeys("xyz", SIZES) | {"flag": [0, 1]}
    found = [tas.tune_knobs(knobs, measure, trials=48, seed=seed).cost for seed in range(4)]
    assert max(found) == measure({"x": 32, "y": 8, "z": 4})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"knobs": {}}, "knobs must be a dict"),
        ({"knobs": {"x": []}}, "knob 'x' needs a list"),
        ({"knobs": {"x": "abc"}}, "knob 'x' needs a list"),
        ({"trials": 0}, "trials must be"),
        ({"measure": lambda config: None}, "measure must return a number"),
        ({"measure": lambda config: 1 / 0}, "all 8 trials failed.*ZeroDivisionError"),
        ({"allowed": lambda config: False}, "accepts none of the 8"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    with pytest.raises(tas.AutoschedError, match=cause):
        tas.tune_knobs(**{"knobs": {"x": SIZES}, "measure": lambda config: 1.0, **arguments})
