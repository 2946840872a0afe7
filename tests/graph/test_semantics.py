"""Corners in which compilers have departed from eager. Those of single operators are in `test_operators`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, on_target, run_python

import torch_autosched as tas

R = torch.randn


@pytest.fixture
def untuned(target, database):
    return lambda function, *args: tas.optimize(
        function, args, target=target, trials=0, library=False, database=database
    )


def test_empty_operands(untuned, target, launches):
    def function(a, b, c):
        return (a @ b).exp(), (a.T @ c).exp()

    args = on_target(target, (R(0, 6), R(6, 3), R(0, 2)))
    torch.testing.assert_close(untuned(function, *args)(*args), function(*args))
    assert launches


def test_picking_nothing_from_empty_rows_of_log_probabilities(untuned, target):
    def function(x, at):
        return x.log_softmax(1).gather(1, at)

    args = on_target(target, (R(4, 0), torch.zeros(4, 0, dtype=torch.int64)))
    torch.testing.assert_close(untuned(function, *args)(*args), function(*args))


def test_a_ragged_average_pools_gradient(untuned, target, launches):
    x = on_target(target, torch.ones(1, 1, 6, 6)).requires_grad_()
    pooled = untuned(lambda a: F.avg_pool2d(a, 4, ceil_mode=True), x)(x)
    pooled.sum().backward()
    assert pooled.flatten().tolist() == [1.0] * 4 and x.grad[0, 0, -1, -1] == 0.25 and len(launches) == 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_rows_further_apart_than_32_bits_reach(target):
    script = f"""
import torch, torch_autosched as tas
rows = torch.empty(2 ** 31 + 24, dtype=torch.uint8).as_strided((3, 8), (2 ** 30 + 8, 1))
rows.copy_(torch.arange(24).view(3, 8))
(result,) = tas.tune(tas.extract_tasks(lambda a: a.sum(1), (rows,), target="{target}"), trials=0)
print(result.kernel(rows).tolist(), "{target}" == "cpu" or "xi64>" in result.kernel.stage("ttir"))
"""
    assert run_python("-c", script).strip() == "[28, 92, 156] True"


@pytest.mark.parametrize("target", ["cpu"])
def test_a_batch_past_a_grid_axis(untuned, launches):
    x = R(66000, 2, 2)
    assert_matches(untuned(lambda a: a @ a, x)(x), lambda a: a @ a, x)
    assert launches


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_dividing_integers_by_zero_raises(untuned):
    a = torch.tensor([-(1 << 63), 5])
    fast = untuned(torch.floor_divide, a, torch.tensor([1, 2]))
    assert fast(a, torch.tensor([-1, -2])).tolist() == [-(1 << 63), -3]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(a, torch.tensor([3, 0]))


def test_autocast(untuned, target, launches):
    def function(x, w):
        return F.linear(x, w).softmax(-1)

    args = on_target(target, (R(5, 16), R(7, 16) / 4))
    with torch.autocast(args[0].device.type, torch.bfloat16):
        torch.testing.assert_close(untuned(function, *args)(*args), function(*args))
    assert launches


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_calls_from_several_threads(untuned, launches):
    def function(x, w):
        return ((x @ w).softmax(-1) @ w).sum(0).tanh()

    weight, batches = R(16, 16), [R(9, 16) for _ in range(24)]
    with torch.no_grad():
        fast = untuned(function, batches[0], weight)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: fast(x, weight)), batches))
    for x, result in zip(batches, results):
        assert_matches(result, function, x, weight)
    assert len(launches) == len(batches)


@pytest.mark.parametrize("target", ["cpu"])
def test_repeated_work_is_done_once_but_results_stay_apart(untuned):
    def function(a, b):
        return torch.sort(a.exp())[0], torch.atan(a.exp()), b * 2, b * 2

    fast = untuned(function, R(5), R(3))
    *_, first, second = fast(R(5), R(3))
    assert first.data_ptr() != second.data_ptr()
    assert {task["name"]: task["count"] for task in fast.report.to_dict()["tasks"]} == {"exp_5": 1, "mul_3": 2}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target", ["cpu"])
def test_the_gradient_of_cross_entropy(untuned, reduction):
    def loss(x, labels, weight):
        return F.cross_entropy(x, labels, weight, ignore_index=2, reduction=reduction)

    args = R(4, 6).requires_grad_(), torch.tensor([5, 2, 0, 5]), torch.rand(6)
    fast = untuned(loss, *args)
    torch.testing.assert_close(*(torch.autograd.grad(f(*args).square().sum(), args[0]) for f in (fast, loss)))
    assert not fast.report.fallbacks


def test_a_narrow_reduction_across_the_rows_of_another(untuned, target, launches):
    def function(x):
        return x.argmax(0, True).any(2)

    x = on_target(target, R(2, 2, 2, 8).permute(3, 2, 1, 0))
    assert torch.equal(untuned(function, x)(x), function(x)) and launches


@pytest.mark.parametrize("target", ["cpu"])
def test_an_input_with_no_gradient_is_no_difference(untuned, launches):
    args = R(3).requires_grad_(), R(3).requires_grad_()
    assert untuned(lambda a, b: a.detach().mul_(2) * b, *args)(*args).requires_grad and launches


@pytest.mark.parametrize(
    "function",
    [
        F.huber_loss,
        F.soft_margin_loss,
        lambda x, y: F.binary_cross_entropy(x, x.flip(0), y),
        lambda x, y: torch.normal(x, y * 0),
    ],
)
def test_a_result_has_its_first_operands_type_where_the_fake_version_promotes(function, database, launches):
    def followed(x, y):
        return function(x, y).cos()

    args = torch.rand(5, 3), torch.rand(5, 3).double()
    fast = torch.compile(followed, backend="autosched", options={"trials": 0, "library": False, "database": database})
    torch.testing.assert_close(fast(*args), followed(*args))
    assert launches


def test_the_mean_of_a_bag_overflows_where_eagers_does(database, launches):
    args = torch.tensor([[0, 1], [1, 2]]), torch.tensor([[6e4], [6e4], [2]]).half()
    fast = tas.optimize(F.embedding_bag, args, trials=0, library=False, database=database)
    torch.testing.assert_close(fast(*args), F.embedding_bag(*args))
    assert launches
