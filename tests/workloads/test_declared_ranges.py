from unittest.mock import patch

import pytest
import torch
from helpers import on_target
from torch.export import Dim

import torch_autosched as tas
from benchmarks.compilations import Compilations, counting_compilations
from torch_autosched.capture.modes import Modes
from torch_autosched.lowering.runtime.launcher import Launcher
from torch_autosched.workloads.calls import Call
from torch_autosched.workloads.declared import declared_kind

N = Dim("n", min=2, max=9)


def function(x, others, scale=None):
    return (x * others["y"][::2]).relu()


def declared(shapes):
    example = Call("", [torch.zeros(4, 3)], {"others": {"y": torch.zeros(8, 3)}}, Modes.now(function))
    return declared_kind(function, example, shapes)


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": {0: N}, "others": {"y": {0: 2 * N}}},
        ((N, 3), {"y": [2 * N, Dim.STATIC]}),
        {"x": {-2: N, 1: None}, "others": {"y": {0: 2 * N}}},
    ],
)
def test_the_forms_of_torch_export(shapes):
    kind = declared(shapes)
    largest = kind.call_at((9,))
    assert kind.variables == [range(2, 10)]
    assert (largest.args[0].shape, largest.kwargs["others"]["y"].shape) == ((9, 3), (18, 3))


def test_a_size_with_no_upper_bound_gets_the_examples_power_of_two():
    assert declared({"x": {0: Dim.AUTO, 1: Dim("m")}}).variables == [range(1, 9), range(1, 9)]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": {0: N}}, "names 'z', and the example has only x, others"),
        ({"x": {2: N}}, "x has 2 dimensions"),
        ({"x": {0: Dim("small", max=3)}}, "does not fit small from 1 to 3"),
        ({"x": {0: N, 1: N}}, "n is both 4 and 3"),
        ({"x": {1: 5}}, "dimension 1 of x is 3, not 5"),
        ({"x": N}, "needs a dict or a tuple"),
        (({0: N},), "1 items, for 2 arguments"),
        ("x", "does not fit the arguments"),
    ],
)
def test_a_mistake_is_named(shapes, cause):
    with pytest.raises(tas.AutoschedError, match=cause):
        declared(shapes)


@pytest.mark.parametrize("how", ["dynamic_shapes", "mark_dynamic"])
@torch.no_grad()
def test_the_whole_range_is_ready_and_ends_where_it_was_declared_to(how, database, tmp_path, launches):
    x, ranges = torch.randn(4, 8), {"dynamic_shapes": ({0: Dim("n", max=20)},)}
    if how == "mark_dynamic":
        ranges = {}
        torch._dynamo.mark_dynamic(x, 0, min=2, max=20)

    def double_sine(x):
        return 2 * x.sin()

    tas.optimize(double_sine, (x,), trials=0, database=database, **ranges).export(path := tmp_path / "kernels.json")
    served = tas.optimize(double_sine, (x,), kernels=path, strict=True, **ranges)
    launches.clear()
    with counting_compilations() as counts, torch.inference_mode():
        for other in (x, torch.randn(2, 8), torch.randn(20, 8)):
            torch.testing.assert_close(served(other), double_sine(other))
    assert counts == Compilations() and len(launches) == 3
    with pytest.raises(tas.MissingKernelError):
        served(torch.randn(21, 8))


@torch.no_grad()
def test_with_no_declared_range_a_larger_one_serves_a_smaller(database, tmp_path, launches):
    fast = tas.optimize(torch.tanh, (torch.randn(100, 40),), dynamic=True, trials=0, database=database)
    with counting_compilations() as counts:
        torch.testing.assert_close(fast(x := torch.randn(5, 7)), x.tanh())
    assert launches and len(fast.report.tasks) == 1 and not counts.traces
    fast.export(path := tmp_path / "kernels.json")
    served = tas.optimize(torch.tanh, (x,), dynamic=True, kernels=path, strict=True)
    assert served.report.tasks.keys() == fast.report.tasks.keys()


@torch.no_grad()
def test_positions_and_fills_do_not_interrupt_a_run_of_kernels(target, database):
    def masked(x):
        positions = torch.arange(len(x), device=x.device)
        return torch.where((positions + 1).new_ones((), dtype=torch.bool) & (positions > 1), x, positions)

    options = {"target": target, "trials": 0, "library": False, "database": database}
    fast = tas.optimize(masked, on_target(target, (torch.randn(4),)), dynamic_shapes=({0: N},), **options)
    for x in on_target(target, [torch.randn(2), torch.randn(9)]):
        with patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as runs:
            result = fast(x)
        assert torch.equal(result, masked(x)) and runs.call_count == 1
    assert fast.report.to_dict()["fallbacks"] == []


@torch.no_grad()
def test_positions_that_the_caller_gets_are_its_own(database, launches):
    def with_positions(x):
        positions = torch.arange(len(x))
        return x + positions, positions

    fast = tas.optimize(with_positions, (x := torch.randn(4),), dynamic_shapes=({0: N},), trials=0, database=database)
    fast(x)[1].zero_()
    launches.clear()
    torch.testing.assert_close(fast(x), with_positions(x))
    assert launches


@torch.no_grad()
def test_an_expanded_input_gives_a_result_with_eagers_strides(database, launches):
    x = torch.randn(8).expand(4, 8)
    fast = tas.optimize(lambda x: x.sin(), (x,), dynamic_shapes=({0: N},), trials=0, database=database)
    launches.clear()
    torch.testing.assert_close(fast(x), x.sin(), check_stride=True)
    assert launches
