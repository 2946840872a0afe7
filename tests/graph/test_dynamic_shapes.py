"""Sizes as run-time arguments: one kernel serves a range of them."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, on_target
from torch import nn

import torch_autosched as tas

R = torch.randn

CASES = {
    "linear": (lambda x, w: F.gelu(x @ w), lambda n: (R(2, n, 20), R(20, 19))),
    "product over the size": (lambda a, b: a.t() @ b, lambda n: (R(n, 18), R(n, n + 3))),
    "rows": (lambda a: (a.softmax(-1), a.mean(-1), a.var(0), a.argmax(1), a.amax()), lambda n: (R(n + 2, n),)),
    "norm": (lambda a, b: F.layer_norm(a + b, (12,)), lambda n: (R(3, n, 12), R(n, 1))),
    "transposed copy": (lambda a: (a * 2).transpose(0, 1).reshape(-1).tanh(), lambda n: (R(n, 5, n),)),
    "cache": (lambda old, new: torch.cat([old, new * 2], 1).exp(), lambda n: (R(2, n, 6), R(2, 1, 6))),
    "last row": (lambda a: (a + 1)[:, -1] * 2, lambda n: (R(3, n, 5),)),
    "convolution": (
        lambda x, w: F.avg_pool2d(F.max_pool2d(F.conv2d(x, w, stride=(1, 2), padding=1), 3, 1, 1), 2, 1, 1),
        lambda n: (R(1, 2, 4, n), R(3, 2, 3, 3)),
    ),
    "gather": (lambda a, at: a[at, :, at - 1] * 2, lambda n: (R(n, 3, n), torch.tensor([n - 1, 0, -2]))),
    "a size as a number": (lambda a: F.group_norm(a / a.shape[2], 2), lambda n: (R(2, 4, n) * 20,)),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        lambda n: (R(1, 2, n, 16), R(1, 2, n * 9, 16)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_kernel_serves_a_range(name, target, database, launches):
    function, make = CASES[name]
    example = on_target(target, make(21))
    for tensor, other in zip(example, make(22)):
        for dim in (dim for dim in range(tensor.dim()) if tensor.shape[dim] != other.shape[dim]):
            torch._dynamo.mark_dynamic(tensor, dim)
    fast = tas.optimize(function, example, target=target, trials=0, library=False, database=database)
    tasks = len(fast.report.tasks)
    for length in (21, 17, 28):
        launches.clear()
        args = on_target(target, make(length))
        assert_matches(fast(*args), function, *args)
        assert launches
    report = fast.report.to_dict()
    assert len(report["tasks"]) == tasks and {f["op"] for f in report["fallbacks"]} <= {"aten.select.int"}


@pytest.mark.slow
@torch.no_grad()
def test_two_hundred_lengths_build_few_variants_and_search_once(database, launches):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)).eval()
    fast = tas.optimize(model, (R(2, 100, 16),), dynamic=True, trials=8, library=False, database=database)
    for count, length in enumerate((torch.randperm(512)[:200] + 1).tolist(), 1):
        x = R(2, length, 16)
        torch.testing.assert_close(fast(x), model(x))
        assert len(launches) == count
    report = fast.report.to_dict()
    assert report["trials"] == 8 and max(Counter(tuple(task["ops"]) for task in report["tasks"]).values()) <= 10
    assert sum(task["time_us"] is not None for task in report["tasks"]) == 2


@pytest.mark.slow
def test_gradients_with_run_time_sizes(database, launches):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 3))
    fast = tas.optimize(model, (R(11, 8),), dynamic=True, trials=0, library=False, database=database)
    for rows in (11, 14, 40):
        x = R(rows, 8)
        loss = fast(x).square().mean()
        launches.clear()
        parameters = list(model.parameters())
        got = torch.autograd.grad(loss, parameters)
        torch.testing.assert_close(got, torch.autograd.grad(model(x).square().mean(), parameters))
        assert launches


def test_a_position_past_the_run_time_size_raises(database):
    fast = tas.optimize(lambda a, at: a[at], (R(12), torch.tensor([1, 2])), dynamic=True, trials=0, database=database)
    with pytest.raises(tas.PositionError):
        fast(R(10), torch.tensor([1, 10]))


@torch.no_grad()
def test_the_tuned_sizes_keep_their_kernels_after_a_call_with_others(database, launches):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU()).eval(), R(20, 16)
    fast = tas.optimize(model, (x,), trials=0, library=False, database=database)
    for value in (x, R(21, 16), x):
        torch.testing.assert_close(fast(value), model(value))
    assert len(launches) == 3
    session = fast._autosched_wrapper.session
    tuned, in_range, again = (graph.extraction.sites[0].task for graph in session.graphs)
    assert again.key == tuned.key and in_range.program.sizes


@torch.no_grad()
def test_what_follows_a_linear_layer_fuses_with_it_though_batch_and_tokens_vary(target, database, launches):
    def block(x, weight, bias):
        y = F.gelu(F.linear(x, weight, bias)) + x
        return F.layer_norm(y, [16]), y * y.square().mean(-1, keepdim=True).rsqrt()

    x, weight, bias = on_target(target, (torch.randn(3, 5, 16), torch.randn(16, 16) / 4, torch.randn(16)))
    for dim in (0, 1):
        torch._dynamo.mark_dynamic(x, dim)
    fast = tas.optimize(block, (x, weight, bias), target=target, trials=0, library=False, database=database)
    assert "addmm_gelu_add" in fast.report.to_dict()["tasks"][0]["name"]
    other = on_target(target, torch.randn(2, 7, 16))
    assert_matches(fast(other, weight, bias), block, other, weight, bias)
    assert launches
