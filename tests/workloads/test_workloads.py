"""`workload=`: what is prepared, and that no later call traces, builds or waits."""

import copy
import gc
import json
import threading

import pytest
import torch
from helpers import on_target
from torch import nn

import torch_autosched as tas
from benchmarks.compilations import Compilations, counting_compilations
from torch_autosched.capture.wrapper import wrapper_of
from torch_autosched.search.store.records import Verdict
from torch_autosched.session import variants
from torch_autosched.session.kernels import Kernels
from torch_autosched.workloads.recording import Recorder


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU()).eval()


def calling(*shapes, device="cpu"):
    @torch.no_grad()
    def workload(model):
        for shape in shapes:
            model(torch.randn(*shape, 16, device=device))

    return workload


def ranges_of(fast):
    return sorted(list(graph.sizes.tops.values()) for graph in wrapper_of(fast).session.graphs)


@pytest.fixture
def options(database):
    return {"trials": 0, "library": False, "database": database, "verbose": False}


def test_every_size_up_to_the_largest_is_served_in_every_mode(target, options, launches):
    device = on_target(target, torch.empty(1)).device
    model = mlp().to(device)
    fast = tas.optimize(model, workload=calling((2, 5), (3, 12), device=device), target=target, freeze=True, **options)
    assert "addmm_gelu_128x32x16_at_most" in str(fast.report)
    made_outside = torch.randn(4, 13, 16, device=device)
    with counting_compilations() as counts:
        for mode in (torch.no_grad, torch.inference_mode):
            for batch, tokens in [(1, 1), (1, 12), (3, 1), (2, 2), (3, 12)]:
                with mode():
                    for x in (torch.randn(batch, tokens, 16, device=device), made_outside[:batch, :tokens]):
                        launches.clear()
                        torch.testing.assert_close(fast(x), model(x))
                        assert len(launches) == 1
    assert counts == Compilations()


def test_a_slice_that_the_model_hands_back_is_the_callers_own(options, launches):
    fast = tas.optimize(lambda x: {"same": x, "new": x.sin()}, workload=calling((3,), (8,)), **options)
    x = torch.randn(5, 32)[:, ::2]
    launches.clear()
    with torch.no_grad():
        result = fast(x)
    assert result["same"] is x and len(launches) == 1
    torch.testing.assert_close(result["new"], x.sin())


@pytest.mark.parametrize(
    "function", [lambda x: x.as_strided((4,), (1,)) * 2, lambda x: x.select_scatter(x[0].sin(), 0, -1)]
)
@torch.no_grad()
def test_a_slice_is_not_copied_for_a_model_that_sees_its_strides(function, options, launches):
    x = torch.randn(5, 32)[:, ::2]
    fast = tas.optimize(function, workload=lambda model: (model(x.contiguous()), model(x)), **options)
    launches.clear()
    torch.testing.assert_close(fast(x), function(x), check_stride=True)
    assert launches


@torch.no_grad()
def test_sizes_that_the_model_refuses_are_left_out_of_its_range(options, launches):
    def function(x):
        return x.narrow(0, 5, 2).sin()

    fast = tas.optimize(function, workload=calling((9,), (16,)), **options)
    launches.clear()
    torch.testing.assert_close(fast(x := torch.randn(12, 16)), function(x))
    assert launches


def test_a_branch_on_a_size_between_those_seen_is_prepared(options, launches):
    def function(x):
        return x.sin() if 10 < len(x) < 14 else x.cos()

    fast = tas.optimize(function, workload=calling((3,), (30,)), **options)
    launches.clear()
    with counting_compilations() as counts, torch.no_grad():
        for rows in range(1, 31):
            torch.testing.assert_close(fast(x := torch.randn(rows, 16)), function(x))
    assert counts == Compilations() and len(launches) == 30


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.head = nn.Sequential(mlp(), nn.Identity()), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(x).tanh()

    def run(self, x):
        return self(next(iter(self.stages))(x))


@torch.no_grad()
def test_a_submodule_that_is_called_on_its_own_is_compiled_and_the_model_left_alone(options, launches):
    model, x = Pipeline().eval(), torch.randn(6, 16)
    children = list(model.modules())
    fast = tas.optimize(model, workload=lambda m: m.run(x), **options)
    launches.clear()
    expected = model.run(x)
    assert not launches and all(a is b for a, b in zip(model.modules(), children, strict=True))
    for one in (fast, copy.deepcopy(fast)):
        torch.testing.assert_close(one.run(x), expected)
    assert len(launches) == 4 and fast.head is model.head and fast.state_dict().keys() == model.state_dict().keys()


@torch.no_grad()
def test_an_fx_module_is_served_by_the_traces_of_its_copies(options, launches):
    model, x = torch.fx.symbolic_trace(mlp()), torch.randn(5, 16)
    fast = tas.optimize(model, workload=calling((3,), (9,)), **options)
    launches.clear()
    with counting_compilations() as counts:
        torch.testing.assert_close(fast(x), model(x))
    assert launches and counts == Compilations() and ranges_of(fast) == [[], [16]]


def test_tasks_count_as_often_as_the_workload_uses_them(options):
    def workload(model):
        hidden = model.stages[0](torch.randn(6, 16))
        for _ in range(7):
            model(hidden)

    with torch.no_grad():
        tasks = tas.optimize(Pipeline().eval(), workload=workload, **options).report.to_dict()["tasks"]
    assert {task["name"]: task["count"] for task in tasks} == {"addmm_gelu_6x32x16": 1, "addmm_tanh_6x4x32": 7}


@torch.no_grad()
def test_past_the_range_pytorch_runs_the_call_while_its_kernels_are_built(options, launches, monkeypatch):
    model, x = mlp(), torch.randn(100, 16)
    fast, may_build, build = (
        tas.optimize(model, workload=calling((3,), (9,)), **options),
        threading.Event(),
        Kernels._build,
    )
    monkeypatch.setattr(Kernels, "_build", lambda *args: may_build.wait(60) and build(*args))
    launches.clear()
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
    assert not launches
    fast(x[:7])  # one that is in range does not wait for that build either
    assert len(launches) == 1
    may_build.set()
    wrapper_of(fast).session.background.wait()
    torch.testing.assert_close(fast(x), model(x))
    assert len(launches) == 2 and ranges_of(fast) == [[], [16], [128]]


@torch.no_grad()
def test_a_file_serves_its_ranges_to_a_smaller_workload_and_strictly_no_more(options, tmp_path, launches):
    model, path = mlp(), tmp_path / "kernels.json"
    tas.optimize(model, workload=calling((3,), (60,)), **options).export(path)
    tas.merge(path, merged := tmp_path / "merged.json")
    assert [one["tops"] for one in json.loads(merged.read_text())["ranges"]] == [[64]]
    served = tas.optimize(model, workload=calling((2,), (4,)), kernels=merged, strict=True, library=False)
    launches.clear()
    with counting_compilations() as counts:
        torch.testing.assert_close(served(x := torch.randn(60, 16)), model(x))
    assert launches and counts == Compilations()
    with pytest.raises(tas.MissingKernelError, match=r"\[65, 16\], which is past its ranges"):
        served(torch.randn(65, 16))
    with pytest.raises(tas.MissingKernelError, match=r"not prepared for a call with float32\[2, 2, 16\]"):
        served(torch.randn(2, 2, 16))


def test_a_call_of_another_kind_runs_in_pytorch_and_is_named(options):
    model = mlp()
    fast, x = tas.optimize(model, workload=calling((3,)), **options), torch.randn(3, 16)
    with pytest.warns(tas.MissingKernelWarning, match="records gradients"):
        assert torch.equal(fast(x), model(x)) and fast(x).requires_grad
    assert "some calls of Sequential" in str(fast.report)


@pytest.mark.slow
@pytest.mark.parametrize(("larger_us", "kept"), [(102.0, [[], [128]]), (104.0, [[], [8], [128]])])
def test_a_variant_stays_only_if_the_larger_range_loses_3_percent(larger_us, kept, options, monkeypatch):
    def race(larger, smaller, _):
        torch.testing.assert_close(larger()(), smaller()())
        return Verdict(larger_us, 100.0)

    monkeypatch.setattr(variants, "race", race)
    workload = calling((3,), (100,))
    fast = tas.optimize(mlp(), workload=workload, **options | {"trials": 2})
    assert ranges_of(fast) == kept and len(fast.report.tasks) == len(kept)
    assert ranges_of(tas.optimize(mlp(), workload=workload, **options)) == kept  # as the database remembers


@pytest.mark.slow
def test_graph_breaks_are_prepared_too(options, launches):
    def function(x):
        y = x.sin()
        return y.exp() if y.abs().sum().item() >= 0 else y

    fast = tas.optimize(function, workload=calling((3,), (12,)), **options)
    with counting_compilations() as counts:
        for mode in (torch.no_grad, torch.inference_mode):
            for rows in (1, 7, 12):
                launches.clear()
                with mode():
                    torch.testing.assert_close(fast(x := torch.randn(rows, 16)), function(x))
                assert len(launches) == 2
    assert counts == Compilations() and "Python code" in str(fast.report)


@pytest.mark.slow
def test_a_workload_may_train_and_the_model_stays_as_it_was(options, launches):
    def step(model, rows):
        model(torch.ones(rows, 16)).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    model = mlp().train()
    eager = copy.deepcopy(model)
    fast = tas.optimize(model, workload=lambda m: [step(m, rows) for rows in (4, 9)], **options)
    assert all(torch.equal(a, b) and a.grad is None for a, b in zip(model.parameters(), eager.parameters()))
    launches.clear()
    with counting_compilations() as counts:
        step(fast, 7), step(eager, 7)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert counts == Compilations() and len(launches) >= 2


@torch.no_grad()
def test_sizes_that_vary_together_are_one_variable_unless_by_chance():
    def kinds(shapes, function):
        recorder = Recorder()
        for call in shapes:
            recorder.wrap(function)(*map(torch.zeros, call))

        def accepts(call):
            return call.args[0].shape[0] == call.args[0].shape[1] or function is not torch.trace

        return [kind.variables for kind in recorder.kinds(accepts)]

    cache_and_mask = [[(2, 3), (2, 4)], [(2, 9), (2, 10)]]
    assert kinds(cache_and_mask, lambda *_: None) == [[range(1, 10)]]
    squares = [[(3, 3)], [(5, 5)]]
    assert kinds(squares, torch.trace) == [[range(1, 6)]] and kinds(squares, torch.sin) == [[range(1, 6)] * 2]
    old_new_and_both = [[(old,), (new,), (old + new,)] for old, new in [(2, 9), (5, 3), (7, 7), (20, 2)]]
    assert kinds(old_new_and_both, lambda *_: None) == [[range(1, 10), range(1, 21)]]


def test_a_workload_that_cannot_be_used_says_why(options):
    batches = iter([torch.randn(3, 16)])
    for arguments, cause in [
        ({"workload": lambda model: None}, "never calls the model"),
        ({"workload": [torch.randn(3, 16)]}, "must be a function"),
        ({"workload": calling((3,)), "args": (torch.randn(3, 16),)}, "pass it alone"),
        ({"workload": torch.no_grad()(lambda model: list(map(model, batches)))}, "is its iterator used up"),
        ({}, "needs example args"),
    ]:
        with pytest.raises(tas.AutoschedError, match=cause):
            tas.optimize(mlp(), **arguments, **options)


def test_no_garbage_of_tracing_is_left_for_a_request_to_collect(options):
    fast = tas.optimize(mlp(), workload=calling((2, 5), (3, 12)), **options)
    assert fast.report.tasks and gc.collect() < 100
