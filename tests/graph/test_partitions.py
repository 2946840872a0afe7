"""The search of the graph: other partitions give the same results, and the decisions on them are kept."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import assert_matches, on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.capture.wrapper import wrapper_of
from torch_autosched.graph.partition import regions
from torch_autosched.lowering.runtime.launcher import allocate
from torch_autosched.search.measure.pieces import Pieces
from torch_autosched.search.rules.layers import reduces_in_one_kernel
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.tuning.contests import CutContest
from torch_autosched.session import decisions, partitions
from torch_autosched.session.decisions import Decisions

PRODUCT, WINDOW, ROWS = "product", "window", "rows"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def block(stride=1, window=3):
    windows = nn.Conv2d(40, 40, window, stride, window // 2, groups=40)
    return [nn.Conv2d(16, 40, 1), nn.ReLU6(), windows, nn.SiLU(), nn.Conv2d(40, 16, 1)]


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def pooled():
    return nn.Sequential(nn.Conv2d(8, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))


def normed():
    return nn.Sequential(nn.Linear(40, 24), nn.LayerNorm(24))


def two_linears():
    return nn.Sequential(nn.Linear(24, 80), nn.GELU(), nn.Linear(80, 24))


# With the targets whose rules make one kernel of each.
CHAINS = {
    (PRODUCT, WINDOW, PRODUCT): (lambda: (Residual(*block()), image(2, 16, 9, 11)), "cpu"),
    (PRODUCT, WINDOW): (lambda: (pooled(), image(1, 8, 13, 10)), "cpu"),
    (WINDOW, PRODUCT): (lambda: (nn.Sequential(*block(2, 5)[2:]), image(1, 40, 11, 9)), "cpu interpreter cuda"),
    (PRODUCT, PRODUCT): (lambda: (two_linears(), torch.randn(2, 35, 24)), "cpu interpreter cuda"),
    (PRODUCT, ROWS): (lambda: (normed(), torch.randn(37, 40)), "interpreter cuda"),
}


def favour(monkeypatch, kind):
    def verdict_on(self, question, verdicts):
        return Verdict(2, 1) if question.region.kind == kind else None

    monkeypatch.setattr(Decisions, "known", lambda self, prefix: {"any": None})
    monkeypatch.setattr(Decisions, "verdict_on", verdict_on)


@pytest.fixture
def optimize(database):
    def optimize(model, x, target="cpu", **options):
        options = {"trials": 0, "freeze": True, "library": False, "database": database, "verbose": False} | options
        x = on_target(target, x)
        return tas.optimize(model.eval().to(x.device), (x,), target=target, **options), x

    with torch.no_grad():
        yield optimize


def tasks_of(fast):
    return [site.task for site in wrapper_of(fast).session.graphs[0].extraction.sites]


@pytest.mark.parametrize("layers", regions.CHAINS, ids="-".join)
def test_a_chain_is_one_kernel_with_eagers_results(layers, target, optimize, monkeypatch, launches):
    favour(monkeypatch, regions.CHAINS[layers])
    make, fusing_targets = CHAINS[layers]
    model, x = make()
    fast, x = optimize(model, x, target)
    launches.clear()
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    (task,), (decision,) = tasks_of(fast), fast.report.to_dict()["decisions"]
    assert launches and decision["is_taken"] and len(decision["tasks"]) == len(layers)
    schedule = wrapper_of(fast).session.kernels.results[task.identity].schedule
    assert reduces_in_one_kernel(schedule.mod) == (target in fusing_targets.split())


def test_the_first_of_two_products_may_be_of_integers(target, optimize, monkeypatch, launches):
    class Quantised(nn.Linear):
        def forward(self, x):
            return super().forward(torch.ops.torch_autosched.int8_mm(x, self.codes.t()) * 0.5)

    favour(monkeypatch, regions.CHAINS[PRODUCT, PRODUCT])
    (model := Quantised(17, 5)).register_buffer("codes", torch.randint(-3, 3, (17, 16), dtype=torch.int8))
    fast, x = optimize(model, torch.randint(-3, 3, (3, 16), dtype=torch.int8), target, freeze=False)
    torch.testing.assert_close(fast(x), model(x))
    assert launches and len(tasks_of(fast)) == 1


def test_a_sum_of_all_of_a_batched_product_is_not_taken_for_scaled_blocks(target, optimize, monkeypatch, launches):
    class Total(nn.Module):
        def forward(self, x):
            return (x @ x.mT).mean()

    favour(monkeypatch, regions.CHAINS[PRODUCT, ROWS])
    fast, x = optimize(Total(), torch.randn(17, 4, 8), target)
    torch.testing.assert_close(fast(x), Total()(x))
    assert launches and len(tasks_of(fast)) == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_bands_and_strips_of_any_size_are_right(stride, optimize, monkeypatch):
    favour(monkeypatch, regions.CHAINS[PRODUCT, WINDOW])
    model, rng = nn.Sequential(*block(stride)[:4]), random.Random(0)
    (task,) = tasks_of(optimize(model, image(1, 16, 15, 9))[0])
    inputs = [allocate(buffer, "cpu").normal_() for buffer in task.signature.arguments]
    spaces = tas.RuleSpace().generate(task)
    assert len(spaces) == 3
    for space in spaces:
        trace = space.trace.with_decisions(dict.fromkeys(space.trace.decisions))
        kernel = tas.build(trace.apply(tas.Schedule(task, rng.getrandbits(31))))
        torch.testing.assert_close(kernel(*inputs), task.library(*inputs)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "function", "counts"),
    [
        (regions.STORED_PROLOGUE, lambda x: (x.sin() @ x.new_ones(24, 16)).relu(), 2),
        (regions.STORED_PRODUCTS, lambda x: (x @ x[:24]).tanh(), 2),
    ],
)
def test_a_fusion_can_be_cut(kind, function, counts, target, database, monkeypatch, launches):
    favour(monkeypatch, kind)
    x = on_target(target, torch.randn(32, 24))
    fast = tas.optimize(function, (x,), target=target, trials=0, library=False, database=database)
    launches.clear()
    assert_matches(fast(x), function, x)
    assert launches and len(tasks_of(fast)) == counts


def test_siblings_can_be_launched_apart(database, monkeypatch):
    def function(x, a, b):
        return (x @ a).relu(), (x @ b).tanh()

    args = torch.randn(32, 24), torch.randn(24, 16), torch.randn(24, 32)
    options = {"target": "interpreter", "trials": 0, "database": database}
    assert len(tasks_of(tas.optimize(function, args, **options))) == 1
    favour(monkeypatch, regions.SIBLINGS_APART)
    fast = tas.optimize(function, args, **options)
    torch.testing.assert_close(fast(*args), function(*args))
    assert len(tasks_of(fast)) == 2


def test_no_chain_hides_a_result_that_something_else_needs(optimize):
    class Tapped(nn.Sequential):
        def forward(self, x):
            hidden = self[1](self[0](x))
            return self[2](hidden), hidden

    fast, _ = optimize(Tapped(*two_linears()), torch.randn(70, 24))
    found = wrapper_of(fast).session.graphs[0].extraction.alternatives.regions()
    assert found and all(len(region.sites) == 1 for region in found)


def test_the_pieces_that_are_timed_do_the_work_of_the_whole(optimize):
    session = wrapper_of(optimize(Residual(*block()), image(1, 16, 8, 8))[0]).session
    contests = [question.contest() for question in session.partitions._questions(session.graphs).values()]
    contest = max(contests, key=lambda contest: len(contest.pieces))
    kernels = [session.kernels.results[task.identity].kernel.lowered for task in contest.pieces]
    pieces = Pieces(contest.whole.program.inputs, kernels, contest.wirings)
    inputs = [allocate(buffer, "cpu").normal_() for buffer in pieces.inputs]
    whole = tas.build(tas.RuleSpace().generate(contest.whole)[0])
    torch.testing.assert_close(pieces(*pieces.prepared(inputs))[0], whole(*inputs), rtol=1e-4, atol=1e-3)
    assert len(kernels) == 3


def test_a_challenger_that_falls_behind_gets_fewer_rounds(optimize):
    whole, *pieces = (replace(tasks_of(optimize(two_linears(), torch.randn(8, 24))[0])[0]) for _ in range(3))
    contest = CutContest(whole, pieces, [], is_whole_by_default=False)
    chances = [contest.challengers_chance({whole: us, pieces[0]: 4, pieces[1]: 6}.get) for us in (None, 9, 12, 30)]
    assert chances[0] == chances[1] == 1 > chances[2] > 0.1 > chances[3]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_decision_is_measured_shared_stored_and_served(target, optimize, monkeypatch, tmp_path, launches):
    measure, measured = CutContest.verdict, []

    def rigged(contest, *arguments):
        measured.append(measure(contest, *arguments))
        return Verdict(2, 1)

    monkeypatch.setattr(CutContest, "verdict", rigged)
    monkeypatch.setattr(partitions, "FEWEST_BYTES", 1)
    monkeypatch.setattr(decisions, "_TRIALS_FOR_EACH", 4)
    monkeypatch.setattr(partitions, "_expected_gain", lambda question: len(question.holders) == 2)
    model = nn.Sequential(Residual(*two_linears()), Residual(*two_linears()))
    fast, x = optimize(model, torch.randn(64, 24), target, trials=4)
    names = [task.name for task in tasks_of(fast)]
    assert len(measured) == 1 and measured[0].original_us > 0 and names == [names[0]] * 2 and "_then_" in names[0]
    assert "two products in one kernel" in str(fast.report) and fast.report.to_dict()["trials"] == 4
    assert "two products in one kernel" in fast.report._repr_html_()

    fast.export(path := tmp_path / "kernels.json")
    for options in ({}, {"kernels": path, "strict": True, "database": None, "search_graph": False}):
        again, _ = optimize(model, x, target, **options)
        launches.clear()
        torch.testing.assert_close(again(x), model(x), rtol=1e-4, atol=1e-5)
        assert launches and [task.name for task in tasks_of(again)] == names
    assert len(tasks_of(optimize(model, x, target, search_graph=False)[0])) == 4
