"""With `freeze=True`, work on weights alone is done once for each set of weights."""

import gc

import pytest
import torch
from helpers import on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.graph.runtime import frozen_values

R = torch.randn


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def conv_norm():
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.Flatten(), nn.Linear(500, 70)
    )
    for tensor in model[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return model.eval()


def operators(fast):
    return [op for task in fast.report.to_dict()["tasks"] for op in task["ops"] * task["count"]]


def test_batch_norm_is_folded_and_weights_are_packed_once(target, database, launches):
    model, x = conv_norm().to(on_target(target, R(1)).device), on_target(target, R(4, 3, 5, 5))
    fast = tas.optimize(model, (x,), target=target, freeze=True, trials=0, library=False, database=database)
    torch.testing.assert_close(fast(x), model(x))
    assert "batch_norm" not in operators(fast) and not fast.report.fallbacks
    assert (len(launches) > 1) == (target == "cpu")
    launches.clear()
    torch.testing.assert_close(fast(-x), model(-x))
    assert len(launches) == 1


def test_instances_keep_their_own_weights_and_notice_a_change(database):
    options = {"freeze": True, "trials": 0, "library": False, "database": database}
    run = torch.compile(lambda model, x: model(x), backend="autosched", options=options)
    first, second, x = conv_norm(), conv_norm(), R(4, 3, 5, 5)
    gc.collect()
    before = len(frozen_values._shared)
    for model in (first, second, first):
        torch.testing.assert_close(run(model, x), model(x))
    kept = len(frozen_values._shared) - before
    first.load_state_dict(conv_norm().state_dict())
    torch.testing.assert_close(run(first, x), first(x))
    del second
    gc.collect()
    assert len(frozen_values._shared) - before == kept // 2 > 0


@pytest.mark.slow
def test_a_bert_layer_takes_at_most_eight_kernels(database):
    import transformers as hf

    config = hf.BertConfig(hidden_size=32, num_attention_heads=2, intermediate_size=48, attn_implementation="sdpa")
    layer, x = hf.models.bert.modeling_bert.BertLayer(config).eval(), R(2, 9, 32)
    fast = tas.optimize(layer, (x,), freeze=True, dynamic=True, trials=0, library=False, database=database)
    assert sum(task["count"] for task in fast.report.to_dict()["tasks"]) <= 8 and not fast.report.fallbacks
    for x in (R(2, 9, 32), R(3, 20, 32)):
        torch.testing.assert_close(fast(x), layer(x))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(8, width) for width in (6, 10, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        a, b, c = (linear(x) for linear in self.linears)
        self.calls += 1
        return a, b.view(-1).softmax(0), c.as_strided((3,), (5,)).sum() * (self.calls + 1), self.linears[0].bias * 2


def test_merged_linears_give_what_separate_ones_would(database):
    model, x = Siblings().eval(), R(5, 8)
    fast = tas.optimize(model, (x,), freeze=True, trials=0, library=False, database=database)
    for calls in (0, 5):
        results = [(model.calls.fill_(calls), function(x))[1] for function in (fast, model)]
        torch.testing.assert_close(*results, check_stride=True)
        results[0][-1].zero_()
    assert operators(fast).count("addmm") == 1


def test_a_search_measures_and_checks_prepared_kernels(database):
    model, x = nn.Linear(40, 50).eval(), R(30, 40)
    (task,) = tas.extract_tasks(model, (x,), freeze=True)
    (result,) = tas.tune(task, trials=4, library=False, database=database)
    assert all(record.measurement.time_us for record in tas.SqliteDatabase(database).records(task))
    (default,) = tas.tune(task, trials=0, database=database.with_name("empty"))
    assert default.kernel.lowered.preparation
    for kernel in (result.kernel, default.kernel):
        torch.testing.assert_close(kernel(model.bias, x, model.weight), model(x))


@pytest.fixture
def frozen_pair(target, database):
    def pair():
        model, x = conv_norm().to(on_target(target, R(1)).device), on_target(target, R(4, 3, 5, 5))
        fast = tas.optimize(model, (x,), target=target, freeze=True, trials=0, library=False, database=database)
        return model, fast, x, fast(x)

    return pair


def test_weights_made_in_inference_mode_can_be_loaded(frozen_pair):
    with torch.inference_mode():
        model, fast, x, before = frozen_pair()
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        state["0.weight"][-1] += 1
        model.load_state_dict(state)
        torch.testing.assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), before)


@pytest.mark.parametrize("target", ["cpu"])
def test_a_fused_optimizers_step_is_seen(frozen_pair):
    model, fast, x, before = frozen_pair()
    model[0].weight.grad = torch.zeros_like(model[0].weight)
    model[0].weight.grad[-1] = 1
    torch.optim.SGD([model[0].weight], lr=1, fused=True).step()
    torch.testing.assert_close(fast(x), model(x))
    assert not torch.allclose(fast(x), before)


def test_a_write_that_cannot_be_seen_needs_a_refresh(frozen_pair):
    model, fast, x, before = frozen_pair()
    model[0].weight.data[-1] += 1
    assert torch.equal(fast(x), before)
    tas.refresh_frozen_weights()
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: model[0].weight.data.mul_(2),
        lambda model, x: model.train()(x) is model.eval(),
        lambda model, x: model.bfloat16().float(),
        lambda model, x: model.load_state_dict(conv_norm().state_dict(), assign=True),
    ],
    ids=["data", "running statistics", "conversion", "assignment"],
)
def test_other_changes_that_are_seen(frozen_pair, change):
    model, fast, x, before = frozen_pair()
    change(model, x)
    torch.testing.assert_close(fast(x), model(x))
    assert not torch.equal(fast(x), before)


def test_each_step_on_a_weight_is_looked_at_once(database, monkeypatch):
    def balanced(x, weight):
        for _ in range(8):
            weight = weight / weight.sum(0, keepdim=True)
            weight = weight / weight.sum(1, keepdim=True)
        return x @ weight

    looks, original = [], frozen_values._key
    monkeypatch.setattr(frozen_values, "_key", lambda *args: looks.append(1) or original(*args))
    args = R(3, 6), nn.Parameter(torch.rand(6, 6))
    fast = tas.optimize(balanced, args, freeze=True, trials=0, library=False, database=database)
    torch.testing.assert_close(fast(*args), balanced(*args))
    assert operators(fast) == ["mm"] and 0 < len(looks) < 1000


def test_kernels_that_prepare_a_weight_in_other_layouts_do_not_share_it(database, launches):
    first, second = (nn.Linear(1, 17, bias=False).double() for _ in range(2))

    def function(x):
        return first(x) * second(x)

    options = {"trials": 0, "library": False, "freeze": True, "dynamic": True, "database": database}
    fast = tas.optimize(function, (R(2, 1).double(),), **options)
    for rows in (2, 17):
        torch.testing.assert_close(fast(x := R(rows, 1).double()), function(x))
    assert launches
