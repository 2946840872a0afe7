"""What only a graph of CUDA tensors meets: cuDNN's settings, the fused attentions, and assertions on the device."""

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, allow_tf32_convolutions, run_python
from torch import nn

import torch_autosched as tas
from torch_autosched.graph.runtime import cuda_graphs

pytestmark = pytest.mark.gpu


def convolution():
    return nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()).eval().cuda(), torch.randn(1, 16, 12, 12).cuda()


@pytest.mark.parametrize(("cudnn", "matmul"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_convolutions_follow_cudnns_precision_and_matmuls_their_own(cudnn, matmul, request):
    allow_tf32_convolutions(cudnn == "tf32")
    torch.backends.cuda.matmul.allow_tf32 = matmul == "tf32"
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    model, x = convolution()
    assert [task.program.precision for task in tas.extract_tasks(model, (x,))] == [cudnn]
    assert [task.program.precision for task in tas.extract_tasks(torch.matmul, (x, x))] == [matmul]
    with torch.backends.cudnn.flags(enabled=False):
        assert [task.program.precision for task in tas.extract_tasks(model, (x,))] == [matmul]


@torch.no_grad()
def test_turning_tf32_off_later_takes_effect(database, launches):
    allow_tf32_convolutions(True)
    model, x = convolution()
    fast = tas.optimize(model, (x,), trials=0, library=False, database=database)
    fast(x)
    allow_tf32_convolutions(False)
    torch.testing.assert_close(fast(x), model(x))
    assert len(set(launches)) == 2 and len(fast.report.to_dict()["tasks"]) == 2


@torch.no_grad()
def test_a_file_from_when_convolutions_followed_matmuls_precision_still_serves(launches):
    allow_tf32_convolutions(True)
    model, x = convolution()
    file = ROOT / "tests/formats/fixtures/kernels-1-gpu-convolution.json"
    with pytest.warns(UserWarning, match="at ieee precision .* to retune"):
        served = tas.optimize(model, (x,), kernels=file, strict=True, library=False)
    assert (served(x) - model(x)).norm() < 2e-3 * model(x).norm() and launches
    with pytest.raises(tas.MissingKernelError, match="has shape"):
        tas.optimize(model, (x[..., :8].contiguous(),), kernels=file, strict=True)


@pytest.mark.parametrize("is_training", [False, True])
def test_grouped_query_attention(is_training, database, launches):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q * 2, k, v, is_causal=True, enable_gqa=True)

    def results(function):
        result = function(*args)
        return result, *(torch.autograd.grad(result, args, torch.ones_like(result)) if is_training else ())

    args = tuple(torch.randn(1, heads, 32, 64).half().cuda().requires_grad_(is_training) for heads in (4, 2, 2))
    fast = tas.optimize(attend, args, trials=0, library=False, database=database)
    for got, wanted in zip(results(fast), results(attend), strict=True):
        assert (got - wanted).float().norm() < 2e-3 * wanted.float().norm()
    share = fast.report.to_dict()["generated_flop_share"]
    assert launches and share == 1


@pytest.mark.slow
@torch.no_grad()
def test_capture_gives_right_values_from_the_kernel_that_stands_in_for_the_scores(database, launches):
    seen = []

    def function(q, k, v):
        result = (q @ k.mT / 4).softmax(-1) @ v
        torch.compiler.disable(lambda: seen.append(result))()

    args = tuple(torch.randn(1, 2048, 16, device="cuda") for _ in range(3))
    tas.extract_tasks(function, args)
    torch.testing.assert_close(seen[0], F.scaled_dot_product_attention(*args))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x.sin() * torch.tensor(2.0).cos(), "on several devices"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2, "runs Python"),
        (lambda x: x.sin() * x.nonzero().sum(), "waits for the GPU"),
    ],
)
def test_what_cannot_be_recorded_runs_without_a_cuda_graph(function, obstacle, database, launches):
    x = torch.ones(8, device="cuda")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.warns(UserWarning, match=obstacle):
        fast = tas.optimize(function, (x,), trials=0, library=False, cuda_graphs=True, database=database)
        for _ in range(3):
            torch.testing.assert_close(fast(x), function(x))
    assert len(launches) >= 3


@torch.no_grad()
def test_recordings_are_limited_and_none_is_made_inside_the_users_own(database, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_RECORDINGS", 1)
    x = torch.randn(16, 8, device="cuda")
    fast = tas.optimize(torch.sin, (x,), trials=0, library=False, cuda_graphs=True, dynamic=True, database=database)
    for rows in (16, 16, 15, 15, 16, 16):
        torch.testing.assert_close(fast(x[:rows].clone()), x[:rows].sin())
    again, result = cuda_graphs.captured(lambda: fast(x))
    x.normal_()
    again()
    torch.testing.assert_close(result, x.sin())


def test_denormals_are_not_taken_for_zero():
    def function(x):
        return x.floor() + x.ceil() + x.exp2() + x.log() + x.tanh() + x.expm1() + x.log1p() + x.sqrt()

    x = torch.full([64], 1e-40, device="cuda")
    (result,) = tas.tune(tas.extract_tasks(function, (x,)), trials=0)
    torch.testing.assert_close(result.kernel(x), function(x))
    for name in ("floor", "ceil", "exp2"):  # the simulated GPU never runs the instructions, so they are read
        kernel = tas.tune(tas.extract_tasks(getattr(torch, name), (x,)), trials=0)[0].kernel
        assert ".ftz" not in kernel.stage("ptx")


def test_an_index_out_of_range_is_an_assertion_on_the_device():
    script = """
import os, torch, torch_autosched as tas
table, ids = torch.randn(10, 4, device="cuda"), torch.tensor([1, 2], device="cuda")
fast = tas.optimize(torch.embedding, (table, ids), trials=0, library=False)
assert torch.equal(fast(table, ids), table[1:3])
try:
    fast(table, ids + 8).cpu()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    assert "device-side assert" in run_python("-c", script)
