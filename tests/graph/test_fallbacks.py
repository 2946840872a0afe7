"""A part of the compiler that raises, or that gives a wrong result, is left out with a warning."""

import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.comparing.rounding import Yardstick
from torch_autosched.graph.partition import extraction
from torch_autosched.graph.passes import channels_last
from torch_autosched.lowering.runtime import kernel
from torch_autosched.session import checking

R = torch.randn


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def untuned(database):
    def optimize(model, *args, **options):
        return tas.optimize(model, args, **{"trials": 0, "library": False, "database": database, **options})

    return optimize


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5), nn.Tanh(), nn.LayerNorm(5)
    return nn.Sequential(*layers).eval(), R(2, 3, 5, 5)


def broken(*args, **kwargs):
    raise KeyError("a bug")


@pytest.mark.parametrize(
    ("part", "runs_kernels"),
    [
        ("capture.dynamo.traced_if_pure", False),
        ("graph.passes.channels_last._channels_last", True),
        ("graph.partition.grouping.fusing_rule", True),
        ("graph.partition.extraction.partition", False),
        ("graph.partition.extraction._site", False),
        ("search.tuning.choice.default_schedule", False),
        ("session.kernels.tune_tasks", True),
        ("lowering.runtime.kernel.lower", False),
        ("session.installing.substitute", False),
    ],
)
@pytest.mark.parametrize("entry", ["optimize", "compile"])
def test_a_step_that_raises_is_left_out(part, runs_kernels, entry, monkeypatch, database, launches):
    (model, x), options = convolutional(), {"trials": int("tune" in part), "library": False, "database": database}
    monkeypatch.setattr(f"torch_autosched.{part}", broken)
    with pytest.warns(tas.FallbackWarning, match=r"raised KeyError \('a bug'\)"):
        fast = torch.compile(model, backend="autosched", options=options)
        fast = tas.optimize(model, (x,), **options) if entry == "optimize" else fast
        torch.testing.assert_close(fast(x), model(x))
    assert bool(launches) == runs_kernels and "a bug" in str(fast.report if entry == "optimize" else tas.report())


def test_a_group_that_cannot_be_a_task_is_split(untuned, monkeypatch):
    original, (model, x) = extraction._site, convolutional()
    monkeypatch.setattr(extraction, "_site", lambda g, *rest: (broken if len(g.nodes) > 1 else original)(g, *rest))
    with pytest.warns(tas.FallbackWarning, match="each is a task of its own"):
        fast = untuned(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert fast.report.to_dict()["generated_flop_share"] == 1 and {len(t.ops) for t in fast.report.tasks.values()} == {
        1
    }


def test_a_wrong_kernel_is_found_and_dropped(untuned, target, monkeypatch, launches, tmp_path):
    def spoilt(part):
        return replace(part, source=part.source.replace("0.375", "0.376"))

    def miscompiled(nest):
        lowered = lower(nest)
        return replace(spoilt(lowered), launches=tuple(map(spoilt, lowered.launches)))

    def function(x, w):
        return ((x @ w).asinh() * 0.375).asinh().tanh(), x.softmax(0)

    lower, args = kernel.lower, on_target(target, (R(4, 6), R(6, 5)))
    monkeypatch.setattr(kernel, "lower", miscompiled)
    with pytest.warns(tas.FallbackWarning, match=r"with the kernel mul_4x5, .*result 0 differs in") as warned:
        fast = untuned(function, *args, target=target)
    assert len(warned) == 1
    assert [row.name for row in fast.report.tasks.values() if row.source == "library"] == ["mul_4x5"]
    fast.export(tmp_path / "kernels.json")
    for tuned in (fast, untuned(function, *args, target=target, kernels=tmp_path / "kernels.json", strict=True)):
        launches.clear()
        torch.testing.assert_close(tuned(*args), function(*args))
        assert launches


def test_a_wrong_pass_is_found_and_dropped_and_serving_repeats_that(untuned, monkeypatch, launches, tmp_path):
    def with_doubled_filters(target, frozen, editor, node):
        found = original(target, frozen, editor, node)
        return found and editor.call(torch.ops.aten.mul.Tensor, found, 2)

    original, (model, x) = channels_last._channels_last, convolutional()
    monkeypatch.setattr(channels_last, "_channels_last", with_doubled_filters)
    with pytest.warns(tas.FallbackWarning, match="with the graph pass channels_last"):
        fast = untuned(model, x, freeze=True)
    fast.export(tmp_path / "kernels.json")
    for tuned in (fast, untuned(model, x, freeze=True, kernels=tmp_path / "kernels.json", strict=True)):
        torch.testing.assert_close(tuned(x), model(x))
        assert tuned.report.to_dict()["generated_flop_share"] == 1 and launches


@pytest.mark.parametrize("what", ["result", "write", "gradient"])
def test_the_original_is_kept_if_tracing_itself_differs(untuned, what, launches):
    def function(x, total):
        slip = 0.01 * torch.compiler.is_compiling()
        total.add_(1 + slip * (what == "write"))
        return x * 2 + slip * (x - x.detach() if what == "gradient" else what == "result")

    with torch.enable_grad(), pytest.warns(tas.FallbackWarning, match="the original is kept"):
        fast = untuned(function, x := R(5, requires_grad=True), torch.zeros(()))
    assert torch.equal(fast(x, torch.zeros(())), x * 2) and not launches


def test_a_call_that_is_not_repeatable_is_not_judged(untuned, launches):
    fast = untuned(lambda x: x.sin() * from_the_clock(), R(5))
    assert fast.report.notes == ["The results were not compared with eager's, as the call is not the same each time"]


@torch.compiler.disable
def from_the_clock():
    return torch.tensor(time.perf_counter_ns() % 1_000_003 + 0.5)


def test_random_draws_are_compared(untuned, monkeypatch):
    verdicts = []
    monkeypatch.setattr(checking, "_mended", lambda session, difference: verdicts.append(difference()) or True)
    assert not untuned(lambda x: F.dropout(x.sin(), 0.5) + torch.rand(50), R(50)).report.notes and verdicts == [None]


def judged(function, variant, x):
    def rerun(mode):
        with mode:
            return {"result": function(x)}

    return Yardstick({"result": function(x)}, rerun).difference({"result": variant(x)})


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: F.layer_norm(x, (77,)), R(30, 77) + 2e4),
        (lambda x: (x.softmax(1).sum(1) * 4).floor(), R(500, 9)),
        (lambda x: (x / 3 * 3 - x).argmax(1), R(50, 9)),
        (lambda x: (x @ x).tanh() @ x, R(40, 40).bfloat16()),
        (lambda x: F.scaled_dot_product_attention(x, x, x * 0 + 3).floor(), R(1, 2, 40, 8)),
        (lambda x: (x - x.mean(0)).bool(), R(1, 50).repeat(3, 1)),
        (lambda x: (1 - x.tanh()) * 1e3, torch.tensor([9.25, 9.5, 9.75])),
        (lambda x: F.layer_norm(x, (2,)).abs().log(), torch.tensor([[-64.0, 64.0], [0.0, 1024.0]])),
        (lambda x: F.group_norm(x, 13, torch.linspace(1, 2, 13, dtype=x.dtype), eps=0.01) == 0, R(40, 13)),
        (lambda x: x.log_softmax(1)[:, 0], torch.tensor([[3.0, -3.25]]).bfloat16()),
        (
            lambda x: (x.logsumexp(1).bfloat16().float() // -0.051).long(),
            torch.tensor([[-2.0, -2, -3, -3, -1]]).bfloat16(),
        ),
    ],
    ids=[
        "cancellation",
        "a threshold",
        "ties",
        "a half type",
        "a mean of equal values",
        "a difference of equal values",
        "a function that saturates",
        "a norm that rounds to 1",
        "a norm of one value",
        "the logarithm of almost 1",
        "a logarithm that its peak cancels",
    ],
)
def test_what_rounding_magnifies_is_no_fault(function, x):
    def more_exact(x):
        return function(x.double()).to(function(x).dtype)

    assert not torch.equal(more_exact(x), function(x)) and judged(function, more_exact, x) is None


@torch.inference_mode()
def test_rounding_is_seen_inside_composite_operators_in_inference_mode():
    def loss(x):
        return F.cross_entropy(x, torch.zeros(len(x), dtype=torch.int64), reduction="none").double()

    x = torch.randint(4, (20, 3)).float()
    assert judged(loss, lambda x: loss(x.double()), x) is None


@pytest.mark.parametrize("spoilt", [lambda y: y * 1.002, lambda y: y * 0, lambda y: y * torch.nan, lambda y: y / 0])
def test_one_wrong_element_is(spoilt):
    def function(x):
        return (x @ x).masked_fill(x > -1, -1e30)

    def variant(x):
        y = function(x)
        y.view(-1)[y.argmax()] = spoilt(y.max())
        return y

    assert "differs in 1 of its 10,000 elements" in judged(function, variant, R(100, 100))
