"""The order of trials, and the arguments that are refused. Nothing here runs a kernel."""

import json
from itertools import product
from math import inf, log2

import pytest
import torch
import triton
from planted import GOOD, double

import torch_autosched as tas
from torch_autosched.autotuning.closeness import are_close, sample_of_written, scale_of, tolerance_for
from torch_autosched.autotuning.nearness import history_for
from torch_autosched.autotuning.offer import Listed, described
from torch_autosched.autotuning.plan import Plan
from torch_autosched.cli.main import main
from torch_autosched.search.store.configs import ConfigTrial, KernelCase

SIZES = [1 << n for n in range(8)]
OFFER = Listed([triton.Config(dict(zip("ABC", sizes))) for sizes in product(SIZES, repeat=3)])


def case(size, target="cuda/one"):
    return KernelCase("kernel", "source", json.dumps({"size": size}), target)


def time_of(config, size):
    return 1 + abs(log2(config["A"] * 32 / size)) + abs(log2(config["B"] / 8)) + abs(log2(config["C"] / 2))


def best_of(trials, here, earlier):
    plan, best = Plan(OFFER.space(0), history_for(here, earlier, 0), 0), inf
    for _ in range(trials):
        point = plan.next()
        plan.learn(point, time := time_of(point.config, 512))
        best = min(best, time)
    return best


def test_a_new_size_is_found_between_its_neighbours():
    configs = list(map(described, OFFER.every()))
    earlier = [ConfigTrial(case(size), one, time_of(one, size), None) for size in (256, 1024) for one in configs]
    assert best_of(10, case(512), earlier) == 1 < best_of(10, case(512), [])


@pytest.mark.parametrize("there", ["interpreter/one", "cuda/Simulated one"])
def test_times_that_are_not_a_gpus_teach_a_gpu_nothing(there):
    assert not history_for(case(8), [ConfigTrial(case(8, there), {"A": 1}, 1.0, None)], 0).searches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_another_order_of_sums_agrees_and_a_missing_term_does_not(dtype):
    terms = torch.randn(4096, 64, dtype=torch.float64)
    terms[:100] = -1e30 if dtype != torch.float16 else 0  # as under a mask
    right, reordered = terms.sum(1).to(dtype), sum(part.sum(1).to(dtype) for part in terms.chunk(4, 1))
    limits = scale_of(right), tolerance_for([dtype, torch.int32], "")
    assert are_close(reordered, right, *limits) and not are_close(terms[:, 1:].sum(1).to(dtype), right, *limits)


def test_a_few_written_elements_of_a_large_tensor_set_its_scale():
    values, is_written = torch.ones(1_000_003), torch.zeros(1_000_003, dtype=torch.bool)
    values[[7, -1]], is_written[[7, -1]] = 50.0, True
    assert scale_of(sample_of_written(values.view(torch.int32), is_written).view(torch.float32)) == 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"configs": GOOD, "knobs": {"BLOCK": [1]}}, "either configs"),
        ({"knobs": {"BLOK": [1, 2]}}, "knob 'BLOK' is no parameter"),
        ({"knobs": {"BLOCK": []}}, "at least one value"),
        ({"configs": GOOD, "trails": 3}, "unknown option 'trails'.*reference"),
        ({"configs": GOOD, "trials": -1}, "trials must be"),
        ({"configs": GOOD, "unchecked": ["tmp"]}, "unchecked names 'tmp'"),
    ],
)
def test_a_mistake_is_named_when_the_kernel_is_defined(arguments, message):
    with pytest.raises(tas.AutoschedError, match=message):
        tas.autotune(**arguments)(double)


def test_a_script_that_is_not_there_is_named(capsys):
    assert main(["tune", "--script", "absent.py"]) == 1 and "no script at absent.py" in capsys.readouterr().err
