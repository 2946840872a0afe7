"""The `cuda_graphs` option. With no GPU, a recording is imitated by calling again on the same memory."""

from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_autosched as tas
from torch_autosched.comparing import race
from torch_autosched.graph.runtime import cuda_graphs
from torch_autosched.search.store.records import Verdict
from torch_autosched.session import verdicts


@pytest.fixture
def recordings(monkeypatch):
    made = []

    def captured(call, pool):
        made.append(results := call())
        return lambda: [old.copy_(new) for old, new in zip(results, call())], results

    monkeypatch.setattr(cuda_graphs, "captured", captured)
    monkeypatch.setattr(torch.cuda, "device_of", nullcontext)
    for name, value in {"is_current_stream_capturing": False, "current_stream": 0, "graph_pool_handle": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    return made


def test_results_outlive_later_calls_and_weights_are_read_in_place(recordings):
    def forward(sizes, frozen, args):
        product = args[0] * args[1]
        return [product, product[1:]]

    replayer, weight = cuda_graphs.Replayer(forward, in_place={0}), torch.ones(3)
    inputs = [torch.randn(6)[::2] for _ in range(4)]
    results = [replayer((), (), [weight.add_(1), x]) for x in inputs]
    assert len(recordings) == 1
    for factor, (x, (whole, tail)) in enumerate(zip(inputs, results), start=2):
        assert torch.equal(whole, factor * x) and tail.data_ptr() == whole[1:].data_ptr()

    other = torch.zeros(3)  # another instance's weight
    assert not any(replayer((), (), [other, x])[0].any() for x in inputs) and len(recordings) == 2


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [(torch.sin, None), (lambda x: x[1:], "view of an input"), (lambda x: x.add_(1) * 2, "effects of its own")],
)
def test_what_cannot_be_recorded_is_named(function, obstacle):
    found = cuda_graphs.replay_obstacle(make_fx(function, tracing_mode="fake")(torch.ones(4)).graph)
    assert found is None if obstacle is None else obstacle in found


@pytest.mark.gpu
@pytest.mark.parametrize("by_user", [False, True])
@torch.no_grad()
def test_a_tuned_model_runs_in_a_cuda_graph(by_user, database, launches):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda().eval()
    x = torch.randn(32, 64, device="cuda")
    fast = tas.optimize(model, (x,), trials=0, library=False, cuda_graphs=not by_user, database=database)
    again, result = cuda_graphs.captured(lambda: fast(x)) if by_user else (None, [fast(x) for _ in range(2)])
    count = len(launches)
    x.normal_()
    torch.testing.assert_close((again() or result) if by_user else fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(launches) == count > 0


@pytest.mark.gpu
@pytest.mark.parametrize("replayed_us", [90, pytest.param(110, marks=pytest.mark.slow)])
@torch.no_grad()
def test_by_default_one_is_used_if_it_measured_faster(replayed_us, database, launches, monkeypatch, tmp_path):
    def step(x, cache, at):
        cache.index_add_(0, at, x.sin())
        return cache.sum(0).cos()

    def dictated(*arguments):
        race.race(*arguments)
        return Verdict(100, replayed_us)

    monkeypatch.setattr(verdicts, "race", dictated)
    x, cache, at = torch.randn(2, 8).cuda(), torch.zeros(5, 8).cuda(), torch.tensor([3, 1]).cuda()
    options = {"library": False, "database": database, "verbose": False}
    untimed = tas.optimize(step, (x, cache, at), trials=0, **options)
    tuned = tas.optimize(step, (x, cache, at), trials=1, **options)
    tuned.export(tmp_path / "kernels.json")
    served = tas.optimize(step, (x, cache, at), kernels=tmp_path / "kernels.json", strict=True, **options)
    assert not cache.any() and not untimed.report.to_dict()["cuda_graphs"]
    for fast in (tuned, served):
        ours, theirs = cache.clone(), cache.clone()
        for _ in range(4):
            launches.clear()
            torch.testing.assert_close((fast(x.normal_(), ours, at), ours), (step(x, theirs, at), theirs))
        assert bool(launches) == (replayed_us > 100)  # a replay passes through no launcher


@pytest.mark.gpu
def test_a_write_by_pytorch_is_recorded_in_and_out_of_inference_mode(database, launches):
    def step(x, cache, at):
        return cache.index_add_(0, at, x.sin()).sum(0)

    at = torch.tensor([3, 1]).cuda()
    options = {"trials": 0, "library": False, "cuda_graphs": True, "database": database}
    fast = tas.optimize(step, (torch.randn(2, 8).cuda(), torch.zeros(5, 8).cuda(), at), **options)
    ordinary = torch.zeros(5, 8).cuda()
    with torch.inference_mode():
        made_inside = torch.zeros(5, 8).cuda()
    calls = [(torch.inference_mode, made_inside), (torch.inference_mode, ordinary), (torch.no_grad, ordinary)]
    for mode, cache in calls:
        with mode():
            for _ in range(4):
                x, theirs = torch.randn(2, 8).cuda(), cache.clone()
                launches.clear()
                torch.testing.assert_close((fast(x, cache, at), cache), (step(x, theirs, at), theirs))
            assert not launches
