"""The tuned model against its original. The race's outcome is dictated, so no test depends on a time."""

import pytest
import torch
from torch import nn

import torch_autosched as tas
from torch_autosched.comparing import race
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.tuning import optimizer
from torch_autosched.session import time_share, verdicts


@pytest.fixture
def dictate(monkeypatch):
    """Makes generated kernels win their tasks, and the whole take so long against 100 us. Gives the races run."""
    monkeypatch.setattr("torch_autosched.search.tuning.choice._library_wins", lambda result: False)
    monkeypatch.setattr(optimizer, "library_competes", lambda task, library: False)

    def dictate(tuned_us):
        races = []

        def dictated(*arguments):
            races.append(race.race(*arguments))
            return Verdict(100, tuned_us)

        monkeypatch.setattr(verdicts, "race", dictated)
        return races

    return dictate


def by_optimize(model, x, **options):
    return tas.optimize(model, (x,), **options)


def by_compile(model, x, **options):
    torch.compiler.reset()
    fast = torch.compile(model, backend="autosched", options=options)
    fast(x)
    return fast


@pytest.mark.parametrize("wrap", [by_optimize, by_compile])
@pytest.mark.parametrize("tuned_us", [90, 110])
@torch.no_grad()
def test_the_faster_is_kept_and_remembered(wrap, tuned_us, dictate, database, launches, capsys):
    model, x, races = nn.Sequential(nn.Linear(16, 24), nn.GELU()).eval(), torch.randn(5, 16), dictate(tuned_us)
    for trials in (2, 0):
        fast = wrap(model, x, trials=trials, database=database)
        launches.clear()
        torch.testing.assert_close(fast(x), model(x))
        assert bool(launches) == (tuned_us < 100)
        assert tas.report().to_dict()["verdicts"][-1]["keeps_original"] == (tuned_us > 100)
    assert len(races) == 1 and races[0].tuned_us > 0
    assert ("the original is kept" in capsys.readouterr().err) == (tuned_us > 100)


@pytest.mark.parametrize("options", [{"library": False}, {"target": "interpreter"}])
@torch.no_grad()
def test_forced_and_interpreted_kernels_do_not_race(options, dictate, database, launches):
    model, x, races = nn.LayerNorm(16).eval(), torch.randn(5, 16), dictate(110)
    fast = tas.optimize(model, (x,), trials=1, database=database, **options)
    launches.clear()
    torch.testing.assert_close(fast(x), model(x))
    assert launches and not races and not fast.report.verdicts


def test_the_race_leaves_no_trace(dictate, database):
    races, model, x = (
        dictate(90),
        nn.Sequential(nn.Linear(16, 24), nn.BatchNorm1d(24), nn.Dropout()),
        torch.randn(5, 16),
    )
    state = torch.get_rng_state()
    by_optimize(model, x, trials=1, database=database)
    assert len(races) == 1 and torch.equal(state, torch.get_rng_state())
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None


@torch.no_grad()
def test_a_graphs_race_draws_none_of_the_callers_random_numbers(dictate, database):
    races, model, x = dictate(90), nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Dropout()), torch.randn(5, 16)
    torch.manual_seed(1)
    expected = model(x), model(x)
    torch.manual_seed(1)
    fast = torch.compile(model, backend="autosched", options={"trials": 1, "database": database})
    torch.testing.assert_close((fast(x), fast(x)), expected)
    assert len(races) == 1


def test_a_graph_that_changes_its_inputs_is_called_only_once(dictate, database):
    races, model = dictate(90), nn.Sequential(nn.Linear(16, 24), nn.BatchNorm1d(24))
    with torch.no_grad():
        by_compile(model, torch.randn(5, 16), trials=1, database=database)
    assert not races and model[1].num_batches_tracked == 1


def test_a_race_with_no_time_left_still_has_a_verdict(monkeypatch):
    calls = []
    monkeypatch.setattr(race, "_LEAST_SECONDS", 0)
    verdict = race.race(lambda: lambda: calls.append("original"), lambda: lambda: calls.append("tuned"), 0)
    assert verdict.tuned_us > 0 and calls == ["original", "tuned"] * 2


def test_the_report_says_why_there_is_no_verdict(database):
    by_compile(nn.Linear(4, 4), torch.randn(2, 4), trials=1, database=database)
    assert "was not timed against the original, as a graph records gradients" in str(tas.report())


def test_a_search_with_no_time_for_a_trial_warns(database):
    with pytest.warns(UserWarning, match="before its first trial"):
        tas.optimize(torch.sin, (torch.randn(7),), budget_s=1e-4, library=False, database=database)


@torch.no_grad()
def test_the_report_leads_with_the_share_of_the_time(dictate, database, monkeypatch):
    """On a clock by which a run of kernels takes 1 s, and the rest of the call 3 s."""
    now, dictated = [0], dictate(90)

    def on_that_clock(call):
        start = now[0]
        is_whole = call() is not None
        now[0] += 3 if is_whole else 1
        return now[0] - start

    monkeypatch.setattr(time_share, "seconds_of", on_that_clock)
    args = torch.randn(24, 32), torch.randn(32, 16)
    report = tas.optimize(lambda a, b: (a @ b).sort().values, args, trials=2, database=database).report
    assert (
        dictated and report.to_dict()["generated_time_share"] == 0.25 and report.to_dict()["generated_flop_share"] > 0.9
    )
    assert "25.0% of the time and" in str(report).splitlines()[0] and "25.0%</b>of the time" in report._page()
    untimed = tas.optimize(lambda a, b: (a @ b).sort().values, args, trials=0, database=database).report
    assert untimed.to_dict()["generated_time_share"] is None
