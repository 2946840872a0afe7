"""Frozen float32 weights that fit in 16 bits are read in 16 bits, and no result changes."""

from dataclasses import replace

import pytest
import torch
from helpers import on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.session import compacting
from torch_autosched.session.kernels import Kernels

OPTIONS = {"freeze": True, "trials": 0, "library": False}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Projections(nn.Module):
    """The two layers become one, so its weight is no parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 192), nn.Linear(256, 64)

    def forward(self, x):
        return self.first(x), self.second(x)


def saved_in(dtype):
    return Projections().to(dtype).float().eval()


def types_read(launches):
    """Of the large inputs of the latest kernels."""
    return {buffer.dtype for call in launches[-1].plan.calls for buffer in call.lowered.inputs if buffer.span > 50_000}


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 1), (torch.float16, 4)])
def test_the_results_are_those_of_32_bits(target, database, launches, dtype, rows):
    x = on_target(target, torch.randn(rows, 256))
    model, results = saved_in(dtype).to(x.device), []
    for compacts in (True, False):
        fast = tas.optimize(model, (x,), target=target, database=database, compact_weights=compacts, **OPTIONS)
        results.append(fast(x))
        assert types_read(launches) == {DType.of(dtype if compacts else torch.float32)}
        assert (compacting.NOTE in fast.report.notes) == compacts
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(results[0], model(x))


def test_unasked_only_the_host_makes_the_copy(target, database, launches):
    x = on_target(target, torch.randn(1, 256))
    tas.optimize(saved_in(torch.bfloat16).to(x.device), (x,), target=target, database=database, **OPTIONS)(x)
    assert types_read(launches) == {DType.bfloat16 if x.is_cpu else DType.float32}


@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 1), (torch.bfloat16, 64)])
def test_full_weights_and_tall_products_stay_as_they_are(database, launches, dtype, rows):
    x = torch.randn(rows, 256)
    tas.optimize(saved_in(dtype), (x,), database=database, **OPTIONS)(x)
    assert types_read(launches) == {DType.float32}


@pytest.mark.parametrize("when", ["at first", "in a workload", "later"])
def test_one_element_that_needs_its_bits_keeps_them(database, launches, when):
    model, x = saved_in(torch.bfloat16), torch.zeros(1, 256)
    x[0, 7] = 1000
    given = {"workload": lambda model: model(x)} if when == "in a workload" else {"args": (x,)}
    model.second.weight[3, 7] += 1e-5 * (when != "later")
    fast = tas.optimize(model, **given, database=database, **OPTIONS)
    fast(x)
    model.second.weight[3, 7] += 1e-5 * (when == "later")
    torch.testing.assert_close(fast(x), model(x))
    assert types_read(launches) == {DType.float32} and compacting.NOTE not in fast.report.notes


@pytest.mark.parametrize("tuned_in", [torch.bfloat16, torch.float32])
def test_an_exported_file_serves_either_sort_of_weights(database, launches, tmp_path, tuned_in):
    x, path = torch.randn(1, 256), tmp_path / "kernels.json"
    tas.optimize(saved_in(tuned_in), (x,), database=database, **OPTIONS).export(path)
    for dtype in (torch.bfloat16, torch.float32):
        served = tas.optimize(model := saved_in(dtype), (x,), kernels=path, strict=True, freeze=True, library=False)
        torch.testing.assert_close(served(x), model(x))
        assert types_read(launches) == {DType.of(dtype)}


def test_a_package_has_the_compact_kernels(database, launches, tmp_path):
    x, path = torch.randn(2, 256), tmp_path / "model.package"
    fast = tas.optimize(saved_in(torch.bfloat16), (x,), database=database, **OPTIONS)
    tas.package(fast, path)
    torch.testing.assert_close(fast(x), tas.load(path)(x), rtol=0, atol=0)
    assert types_read(launches) == {DType.bfloat16}


@pytest.mark.parametrize(("library_us", "source"), [(95, "default"), (50, "library")])
def test_the_library_needs_a_wide_lead(database, monkeypatch, library_us, source):
    def measured(self, task):
        times = {"generated_us": 100, "default_us": 100, "library_us": library_us}
        return replace(stored(self, task), source="library", **times)

    stored = Kernels._stored_or_default
    monkeypatch.setattr(Kernels, "_stored_or_default", measured)
    model = nn.Linear(256, 256, bias=False).bfloat16().float().eval()
    fast = tas.optimize(model, (torch.randn(1, 256),), database=database, freeze=True, trials=0)
    assert [task["source"] for task in fast.report.to_dict()["tasks"]] == [source]


def test_two_uses_of_one_task_read_their_own_slices(database, launches):
    def both(x):
        return layer(x[:1]).relu(), other(x[1:]).relu()

    layer, other = (nn.Linear(256, 256).bfloat16().float().requires_grad_(False) for _ in range(2))
    fast = tas.optimize(both, (x := torch.randn(2, 256),), database=database, **OPTIONS)
    torch.testing.assert_close(fast(x), both(x))
    assert types_read(launches) == {DType.bfloat16} and len(fast.report.to_dict()["tasks"]) == 1
