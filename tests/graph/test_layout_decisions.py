"""Each stretch of convolutions has a layout of its own, which a measurement may change."""

import pytest
import torch
from helpers import on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.lowering.build import lower
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.tuning.contests import Contest
from torch_autosched.session import decisions, layouts


class TwoStretches(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 5, 1))
        self.depthwise = nn.Conv2d(3, 3, 3, groups=3)

    def forward(self, x):
        return self.dense(x), self.depthwise(x)


@pytest.fixture
def checked(target, database, launches, monkeypatch):
    """Gives the tuned model, and how many of its tasks convert a layout."""
    monkeypatch.setattr(layouts, "FEWEST_ELEMENTS", 1)
    x = on_target(target, torch.randn(1, 3, 9, 10))
    model = TwoStretches().eval().to(x.device)

    @torch.no_grad()
    def checked(**options):
        options = {"trials": 0, "freeze": True, "library": False, "database": database, "verbose": False} | options
        fast = tas.optimize(model, (x,), target=target, **options)
        launches.clear()
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5, check_stride=True)
        assert launches and not fast.report.fallbacks
        return fast, sum("clone" in task["ops"] for task in fast.report.to_dict()["tasks"])

    return checked


@pytest.mark.parametrize(("kind", "conversions"), [(None, 2), (layouts.KINDS[0], 0), (layouts.KINDS[1], 3)])
def test_one_stretch_changes_and_the_other_does_not(kind, conversions, checked, monkeypatch):
    def verdict_on(self, question, verdicts):
        return Verdict(2, 1) if getattr(question, "kind", "") == kind else None

    monkeypatch.setattr(layouts, "_start_of_keys", lambda stretch: "any")
    monkeypatch.setattr(decisions.Decisions, "known", lambda self, prefix: {"any": None})
    monkeypatch.setattr(decisions.Decisions, "verdict_on", verdict_on)
    assert checked()[1] == conversions


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_layout_is_measured_stored_and_served(checked, monkeypatch, tmp_path):
    measure, measured = Contest.verdict, []

    def rigged(contest, *arguments):
        measured.append(measure(contest, *arguments))
        return Verdict(2, 1) if len(contest.holders) == 2 else Verdict(1.05, 1)

    monkeypatch.setattr(Contest, "verdict", rigged)
    monkeypatch.setattr(decisions, "_TRIALS_FOR_EACH", 3)
    fast, conversions = checked(trials=6, cuda_graphs=False)
    assert len(measured) == 2 and all(measured) and conversions == 0
    taken = {one["other_way"]: one["is_taken"] for one in fast.report.to_dict()["decisions"]}
    assert taken == dict(zip(layouts.KINDS, (True, False))) and layouts.KINDS[0] in str(fast.report)

    fast.export(path := tmp_path / "kernels.json")
    assert checked()[1] == checked(kernels=path, strict=True, database=None, search_graph=False)[1] == 0
    assert checked(search_graph=False)[1] == 2


@pytest.mark.parametrize("window", [1, 3])
@torch.no_grad()
def test_a_result_that_leaves_channels_last_is_transposed_in_registers_and_not_scattered(window):
    layer, x = nn.Conv2d(32, 32, window, padding=window // 2).eval(), torch.randn(1, 32, 32, 32)
    (task,) = tas.extract_tasks(layer, (x,), freeze=True)
    spaces = tas.RuleSpace().generate(task)
    assert ("winograd" in str(spaces[0].trace)) == (window == 3)
    assert not any("scattered" in lower(space.mod).source for space in spaces)
