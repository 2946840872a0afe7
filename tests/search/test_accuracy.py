"""The check must pass every correct kernel, and fail the nearly correct ones."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import matmul_task, only_task

import torch_autosched as tas
from torch_autosched.lowering.build import load, lower
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.space.default import default_schedule


def verdict(task, lowered):
    return next(filter(None, (check(lowered, load(lowered), case) for case in make_cases(task.program, "cpu"))), None)


def edited(lowered, old, new):
    assert old in lowered.source
    return replace(lowered, source=lowered.source.replace(old, new))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("depth", [64, 768, 4608, 50_000])
def test_a_sequential_sum_passes_and_one_dropped_term_fails(depth, dtype):
    task = matmul_task(8, 8, depth, dtype=dtype)
    lowered = lower(tas.Schedule(task).mod)
    assert verdict(task, lowered) is None
    end = ", {})" if "block_start" in lowered.source else "k < {}"
    assert "wrong result" in verdict(task, edited(lowered, end.format(depth), end.format(depth - 1)))


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("i < 8", "i < 7", "nan instead of"), ("j < 12", "j < 13", "wrote outside"), ("k < 16", "k < 17", "wrong result")],
)
def test_poison_shows_unwritten_results_and_stray_accesses(old, new, problem):
    task = matmul_task(8, 12, 16)
    assert problem in verdict(task, edited(lower(tas.Schedule(task).mod), old, new))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.rsqrt().log(),
        lambda x: (x * 40).exp().sum(1),
        lambda x: F.layer_norm(x.half(), (33,)),
        lambda x: torch.where(x.sum(1) > 0, 1.0, x.amax(1)),
        lambda x: (x * 3).long().sum(0),
    ],
)
def test_correct_kernels_pass_on_inputs_in_their_domain(function):
    task = only_task(function, torch.randn(33, 40).t()[::2])
    cases = make_cases(task.program, "cpu")
    assert cases[0].inputs[0].stride() == (2, 40) and cases[0].decisive_share > 0.9
    assert verdict(task, lower(default_schedule(task).mod)) is None


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
def test_a_write_in_place_is_no_stray_write(shape):
    task = only_task(lambda counter: counter.add_(1), torch.zeros(shape, dtype=torch.int64))
    assert task.program.writes and verdict(task, lower(default_schedule(task).mod)) is None


def test_real_inputs_measure_what_random_ones_cannot(database):
    x = torch.rand(64) + 1001
    task = only_task(lambda a: (a - 1000).sqrt(), x)
    with pytest.warns(UserWarning, match="with_inputs"):
        (blind,) = tas.tune(task, trials=5, library=False, database=database)
    assert (blind.source, blind.time_us, blind.trials) == ("default", None, 0)
    (result,) = tas.tune(task.with_inputs(x), trials=1, library=False, database=database)
    assert result.time_us > 0 and result.source == "default"


def test_indices_that_the_library_trusts_are_drawn_in_range():
    def gradient(grad, x, indices):
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices)

    task = only_task(gradient, torch.randn(9, 1, 1), torch.randn(9, 2, 2), torch.zeros(9, 1, 1, dtype=torch.long))
    (indices,) = (tensor for tensor in make_cases(task.program, "cpu")[0].inputs if tensor.dtype == torch.long)
    assert 0 <= indices.min() < indices.max() < 4


def test_an_integer_sum_must_be_exact():
    task = only_task(torch._int_mm, *(torch.zeros(shape, dtype=torch.int8) for shape in ((8, 5000), (5000, 8))))
    lowered = lower(tas.Schedule(task).mod)
    assert verdict(task, lowered) is None
    assert "wrong result" in verdict(task, edited(lowered, "splat_i32x1(0)", "splat_i32x1(1)"))


def test_ties_in_quantising_pass_and_a_scale_that_is_slightly_off_fails():
    def layer(x, codes):
        # Every other value is within a rounding of a tie.
        quantised = ((x * 8).floor() / 2 / 3.0 * 3.0).round().clamp(-128, 127).to(torch.int8)
        return torch._int_mm(quantised.where(x.abs() < 0.2, (x * 40).round().clamp(-99, 99).to(torch.int8)), codes)

    task = only_task(layer, torch.randn(16, 256), torch.zeros(256, 16, dtype=torch.int8))
    lowered = lower(default_schedule(task).mod)
    assert make_cases(task.program, "cpu")[0].decisive_share == 1 and verdict(task, lowered) is None
    assert verdict(task, edited(lowered, "* 3.0f", "* 2.9999998f")) is None
    assert "wrong result" in verdict(task, edited(lowered, "40.0f", "41.0f"))
