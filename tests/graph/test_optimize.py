"""What `optimize` and the `torch.compile` backend promise."""

import copy
import json
import pickle
import random

import pytest
import torch
from helpers import on_target, run_python
from torch import nn

import torch_autosched as tas
from torch_autosched.backend import autosched


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 24), nn.LayerNorm(24), nn.Linear(24, 8)

    def forward(self, x, scale=1.0):
        return {"logits": self.down(self.norm(self.up(x).tanh())) * scale}

    def predict(self, x):
        return self(x)["logits"].argmax(-1)


class Broken(Net):
    def forward(self, x):
        hidden = self.up(x).tanh()
        torch._dynamo.graph_break()
        return {"logits": self.down(self.norm(hidden))}


@pytest.fixture
def untuned(database):
    def optimize(model, *args, kwargs=None, **options):
        return tas.optimize(model, args, kwargs, **{"trials": 0, "library": False, "database": database, **options})

    return optimize


@pytest.fixture
def x():
    return torch.randn(5, 16)


@torch.no_grad()
def test_it_is_called_like_the_model_and_shares_its_parameters(untuned, x, target, launches):
    model, x = Net().eval().to("cuda" if target == "cuda" else "cpu"), on_target(target, x)
    fast = untuned(model, x, kwargs={"scale": 2.0}, target=target)
    assert isinstance(fast, Net) and list(fast.state_dict()) == list(model.state_dict())
    for _ in range(2):
        torch.testing.assert_close(fast(x, scale=2.0), model(x, scale=2.0))
        model.up.weight.mul_(2)
    assert len(launches) == 2
    assert torch.equal(fast.predict(x), model.predict(x)) and len(launches) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Net, Broken])
@torch.no_grad()
def test_twenty_instances_each_give_their_own_answers(untuned, x, kind, launches):
    models = [kind().eval() for _ in range(20)]
    for model, fast in [(model, untuned(model, x)) for model in models]:
        launches.clear()
        torch.testing.assert_close(fast(x), model(x))
        assert len(launches) == (2 if kind is Broken else 1)
        assert fast.report.to_dict()["generated_flop_share"] == 1


@pytest.mark.slow
@torch.no_grad()
def test_twenty_instances_under_torch_compile(x, launches, database):
    options = {"trials": 0, "library": False, "database": database}
    for count in range(1, 21):
        model = Net().eval()
        torch.testing.assert_close(torch.compile(model, backend=autosched, options=options)(x), model(x))
        assert len(launches) == count


def test_tuning_changes_nothing(database):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(4), 0

        def forward(self, x, total):
            self.calls += 1
            total.add_(x.sum())
            return self.norm(x) * torch.rand_like(x)

    model, x, total = Stateful(), torch.ones(6, 4), torch.zeros(())
    before = torch.get_rng_state(), random.getstate(), copy.deepcopy(model.state_dict())
    fast = tas.optimize(model, (x, total), trials=2, library=False, database=database)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    torch.testing.assert_close(model.state_dict(), before[2], rtol=0, atol=0)
    assert model.calls == total == 0
    fast(x, total)
    assert (model.calls, total) == (1, 24)


@pytest.mark.slow
def test_what_a_first_search_imports_draws_no_random_numbers(tmp_path):
    script = """
import random, numpy, torch
x = torch.ones(8, 8)
def states():
    _, key, position, *_ = numpy.random.get_state()
    return random.getstate(), key.tolist(), position, torch.get_rng_state().tolist()
before = states()
import torch_autosched as tas
fast = tas.optimize(torch.mm, (x, x), trials=2, library=False, database="measurements.sqlite")
fast.report.save("report.html")
print(fast.report.to_dict()["trials"], states() == before)
"""
    assert run_python("-c", script, cwd=tmp_path).split()[-2:] == ["2", "True"]


def test_gradients_match(untuned, x, target, launches):
    model, x = Net().to("cuda" if target == "cuda" else "cpu"), on_target(target, x).requires_grad_()
    fast = untuned(model, x, target=target)
    loss = fast(x)["logits"].square().sum()
    launches.clear()
    inputs = [x, *model.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(loss, inputs), torch.autograd.grad(model(x)["logits"].square().sum(), inputs)
    )
    assert launches


@pytest.mark.parametrize("dynamic", [None, True, False])
@torch.no_grad()
def test_a_new_shape_runs_generated_kernels_and_measures_nothing(untuned, x, dynamic, launches):
    model = Net().eval()
    fast = untuned(model, x, dynamic=dynamic, trials=1)
    for count, rows in enumerate([3, 7, 5, 3], 1):
        other = torch.randn(rows, 16)
        torch.testing.assert_close(fast(other), model(other))
        assert len(launches) == count
    assert fast.report.to_dict()["trials"] == 1


def test_other_operators_stay_with_pytorch_and_are_reported(untuned, launches):
    def function(a, empty):
        return (a * 2).sort().values.exp(), empty @ a, (a.cfloat() * 1j).imag

    args = torch.randn(6, 3), torch.randn(0, 6)
    fast = untuned(function, *args)
    torch.testing.assert_close(fast(*args), function(*args))
    reasons = {fallback["op"]: fallback["reason"] for fallback in fast.report.to_dict()["fallbacks"]}
    assert reasons["aten.sort.default"] == "no definition" and reasons["aten.mm.default"] == "a tensor is empty"
    assert "complex64" in reasons["aten._to_copy.default"] and len(launches) == 2


def test_views_and_writes_behave_as_in_eager(untuned):
    def function(a, b):
        doubled = a * 2
        a.add_(b)
        return doubled, doubled.t(), b[0], a * 1, torch.ones(3)

    fast = untuned(function, torch.randn(3, 4), torch.randn(3, 4))
    for _ in range(2):
        a, b = torch.randn(3, 4), torch.randn(3, 4)
        twin = a.clone()
        results = fast(a, b)
        torch.testing.assert_close((results, a), (function(twin, b), twin))
        assert results[0].data_ptr() == results[1].data_ptr() and results[2].data_ptr() == b.data_ptr()
        assert results[3].data_ptr() != a.data_ptr()
        results[4].zero_()  # must not reach the next call


def test_random_numbers_are_drawn_at_each_call(untuned):
    fast = untuned(lambda a: a + torch.rand(4), torch.zeros(4))
    assert not torch.equal(fast(torch.zeros(4)), fast(torch.zeros(4)))


@torch.no_grad()
def test_copies_and_pickles(untuned, x, launches):
    fast = untuned(Net().eval(), x)
    twin, loaded = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    torch.testing.assert_close(loaded(x), fast(x))
    twin.down.bias.add_(1)
    torch.testing.assert_close(twin(x)["logits"], fast(x)["logits"] + 1)
    assert len(launches) == 3 and type(loaded) is Net


def test_tasks_are_deduplicated_weighted_and_heaviest_first():
    model = nn.Sequential(nn.LayerNorm(64), *[nn.Linear(64, 64) for _ in range(3)]).eval()
    tasks = tas.extract_tasks(model, (torch.randn(32, 64),))
    assert [(task.name, task.count) for task in tasks] == [("addmm_32x64x64", 3), ("layer_norm_32x64", 1)]


def test_the_report(untuned, x, capsys):
    fast = untuned(Net().eval(), x, trials=4, library=True)
    data = json.loads(json.dumps(fast.report.to_dict()))
    assert (data["target"], data["trials"], data["reused"]) == ("cpu", 4, 0)
    row = data["tasks"][0]
    assert (row["name"], row["ops"], row["count"]) == ("addmm_tanh_5x24x16", ["addmm", "tanh"], 1)
    assert row["time_us"] > 0 and row["library_us"] > 0 and row["source"] in ("search", "default", "library")
    shown = capsys.readouterr().err
    assert "Tuning" in shown and str(fast.report) in shown and row["name"] in str(tas.report())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 3}, "unknown option 'budget'; the valid ones are target, arch, budget_s"),
        ({"target": "tpu"}, "one of auto, cuda, interpreter, cpu"),
        ({"arch": "sm_1"}, "sm_80"),
        ({"trials": -1}, "0 or more"),
        ({"budget_s": float("nan")}, "0 or more seconds"),
        ({"library": "no"}, "True or False"),
        ({"database": "/"}, "cannot use the database"),
    ],
)
def test_bad_options_name_the_valid_ones(options, cause, x):
    with pytest.raises(tas.AutoschedError, match=cause):
        tas.optimize(torch.sin, (x,), **options)


def test_args_must_be_a_tuple(x):
    with pytest.raises(tas.AutoschedError, match=r"such as \(x,\)"):
        tas.optimize(torch.sin, x)


@pytest.mark.slow
def test_the_backend_needs_no_import_and_no_main_guard(tmp_path, database):
    (tmp_path / "search.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "script.py").write_text(
        """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).eval(), torch.randn(4, 8)
fast = torch.compile(model, backend="autosched", options={"trials": 3, "library": False, "database": sys.argv[1]})
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
    torch.testing.assert_close(fast(x[:3]), model(x[:3]))
import torch_autosched as tas
print(tas.report().to_dict()["trials"], tas.report().to_dict()["generated_flop_share"])
"""
    )
    assert run_python("script.py", database, cwd=tmp_path).split() == ["3", "1.0"]


def test_a_module_that_a_function_closes_over_is_left_alone(untuned, x, launches):
    norm = nn.BatchNorm1d(16)
    fast = untuned(lambda a: norm(a), x)
    assert norm.num_batches_tracked == 0
    with torch.no_grad():
        fast(x)
    assert norm.num_batches_tracked == 1 and launches


def test_what_dynamo_cannot_trace_is_reported(untuned, x):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(16, 4)

        def forward(self, x):
            return self.lstm(x)[0].relu()

    (fallback, *_) = untuned(Recurrent().eval(), x).report.to_dict()["fallbacks"]
    assert fallback["reason"].startswith("Dynamo cannot trace it") and "RNN" in fallback["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_pytorchs_own_transformer_layer(untuned, norm_first):
    model = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first, activation="gelu").eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]])
    for kwargs in ({}, {"src_key_padding_mask": padding}, {"src_mask": torch.ones(5, 5).triu(1).bool()}):
        fast = untuned(model, x, kwargs=kwargs)
        torch.testing.assert_close(fast(x, **kwargs), model(x, **kwargs))
        assert any("attention" in task["ops"] for task in fast.report.to_dict()["tasks"])


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("join", [lambda a, b: torch.cat([a, b]), lambda a, b: torch.nn.functional.pad(b, (2, 1))])
def test_positions_that_are_put_together_are_checked_too(untuned, join, target, launches):
    def function(table, a, b):
        return torch.nn.functional.pad(torch.embedding(table, join(a, b)), (0, 0, 3, 3))

    table, a, b = torch.randn(5, 4), torch.tensor([0, 1, 2]), torch.tensor([0, 1, 4])
    fast = untuned(function, table, a, b, target=target)
    assert torch.equal(fast(table, a, b), function(table, a, b)) and len(launches) == 1
    with pytest.raises(IndexError):
        fast(table, a, b + 1)


@pytest.mark.parametrize("bad", [10, -1])
def test_an_index_out_of_range_raises_as_in_eager(untuned, bad):
    table, ids = torch.randn(10, 4), torch.tensor([1, 2])
    fast = untuned(lambda t, i: torch.embedding(t, i + 0), table, ids)
    assert torch.equal(fast(table, ids), table[1:3])
    with pytest.raises(IndexError, match=f"found {bad}, for a dimension of size 10"):
        fast(table, torch.tensor([1, bad]))
    with pytest.raises(tas.PositionError):
        tas.tune(tas.extract_tasks(torch.embedding, (table, ids)), trials=0)[0].kernel(table, torch.tensor([bad, 1]))


def test_where_the_library_keeps_a_product_the_rest_is_one_kernel(untuned, launches):
    def function(a, b):
        return ((a @ b).tanh() + 1) * a

    args = torch.randn(8, 8).double(), torch.randn(8, 8).double()
    fast = untuned(function, *args, library=True)
    torch.testing.assert_close(fast(*args), function(*args))
    choices = [(task["ops"], task["source"]) for task in fast.report.to_dict()["tasks"]]
    assert choices == [(["mm", "tanh", "add", "mul"], "library"), (["tanh", "add", "mul"], "default")]
    assert len(launches) == 1
