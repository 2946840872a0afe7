"""Seeing what a tuned model does, and telling it what to do."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target, only_task
from torch import nn

import torch_autosched as tas
from torch_autosched import backend
from torch_autosched.graph.runtime import substitution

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


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.norm, self.up, self.breaks = nn.LayerNorm(8), nn.Linear(8, 8), breaks

    def forward(self, x):
        x = self.norm(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return F.gelu(self.up(x))


def two_blocks(breaks=False):
    return nn.Sequential(Block(breaks), Block(breaks)).eval()


def generated(fast):
    """How often each operator runs in a kernel."""
    tasks = fast.report.to_dict()["tasks"]
    return {op: sum(task["count"] * task["ops"].count(op) for task in tasks) for op in ("layer_norm", "addmm", "gelu")}


def test_a_profile_shows_each_kernel_by_its_tasks_name(untuned, target):
    model, x = two_blocks(), R(4, 8)
    (x,) = on_target(target, [x])
    fast = untuned(model.to(x.device), x, target=target)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(fast(x), model(x))
    shown = {event.key: event.count for event in profile.key_averages()}
    tasks = fast.report.to_dict()["tasks"]
    assert len(tasks) >= 1 and all(shown[task["name"]] == task["count"] for task in tasks)


def test_nothing_is_recorded_for_a_profiler_that_is_off(untuned, launches, monkeypatch):
    fast = untuned(two_blocks(), x := R(4, 8))
    monkeypatch.setattr(torch.profiler, "record_function", None)
    fast(x)
    assert len(launches) == 1


def test_decisions_are_logged(untuned, monkeypatch, request):
    logger, handler = logging.getLogger("torch_autosched"), BufferingHandler(capacity=100)
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.DEBUG)
    request.addfinalizer(lambda: logger.setLevel(logging.NOTSET))
    fast = untuned(lambda x: x.sin().atan(), R(8))
    (task,) = fast.report.to_dict()["tasks"]
    messages = {record.getMessage(): record.levelno for record in handler.buffer}
    assert any(text.startswith(f"{task['name']} on cpu") and ": default, after 0 trials" in text for text in messages)
    assert messages["aten.atan.default stays with PyTorch: no definition"] == logging.INFO
    assert messages[f"the trace of {task['name']}:\n{task['trace']}"] == logging.DEBUG


@pytest.mark.parametrize(
    ("mode", "seconds", "cuda_graphs"),
    [("reduce-overhead", 60, True), ("max-autotune", 300, None), ("max-autotune-no-cudagraphs", 300, False)],
)
def test_a_mode_stands_for_options(mode, seconds, cuda_graphs, monkeypatch, launches):
    seen = []
    monkeypatch.setattr(
        backend, "allowance_for_graph", lambda session, *_: seen.append(session)
    )  # so nothing is searched
    torch.testing.assert_close(torch.compile(torch.sin, backend="autosched", mode=mode)(x := R(8)), x.sin())
    assert (seen[0].budget.seconds, seen[0].options.cuda_graphs) == (seconds, cuda_graphs) and launches


def test_an_unknown_mode_names_the_known_ones():
    with pytest.raises(Exception, match="no mode 'fastest'; use one of default, reduce-overhead"):
        torch.compile(torch.sin, backend="autosched", mode="fastest")(R(8))


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        (lambda model: "gelu", (2, 2, 0)),
        (lambda model: [F.linear, torch.ops.aten.native_layer_norm], (0, 0, 2)),
        (lambda model: "addmm_gelu_4x8x8", (2, 0, 0)),
        (lambda model: "1.up", (2, 1, 2)),
        (lambda model: model[0], (1, 1, 1)),
        (lambda model: nn.LayerNorm, (0, 2, 2)),
    ],
    ids=["operator", "functions", "task", "path", "submodule", "class"],
)
def test_what_is_excluded_stays_with_pytorch_also_when_served(exclude, left, untuned, launches, tmp_path):
    model, x = two_blocks(), R(4, 8)
    fast = untuned(model, x, exclude=exclude(model))
    fast.export(tmp_path / "kernels.json")
    served = untuned(model, x, kernels=tmp_path / "kernels.json", strict=True)
    for tuned in (fast, served):
        torch.testing.assert_close(tuned(x), model(x))
        assert tuple(generated(tuned).values()) == left and "the option exclude says so" in str(tuned.report)
    assert launches


def test_after_a_graph_break_a_submodule_is_excluded_in_all_that_share_its_code(untuned):
    model, x = two_blocks(breaks=True), R(4, 8)
    assert generated(untuned(model, x))["addmm"] == 2
    assert generated(untuned(model, x, exclude="1.up")) == {"layer_norm": 2, "addmm": 0, "gelu": 2}


@torch.enable_grad()
def test_an_excluded_submodules_backward_stays_with_pytorch_too(untuned):
    fast = untuned(two_blocks().train(), R(4, 8), exclude=nn.Linear)
    ops = {op for task in fast.report.to_dict()["tasks"] for op in task["ops"]}
    assert "gelu" in ops and not ops & {"mm", "addmm"}


def test_no_pass_makes_something_else_of_an_excluded_operator(untuned):
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval(), R(1, 2, 6, 6)
    fast = untuned(model, x, freeze=True, exclude=nn.BatchNorm2d)
    assert [fallback["reason"] for fallback in fast.report.to_dict()["fallbacks"]].count("the option exclude says so")
    torch.testing.assert_close(fast(x), model(x))


def test_torch_compile_excludes_by_path(database):
    options = {"trials": 0, "library": False, "database": database, "exclude": ["up"]}
    fast, x = torch.compile(Block().eval(), backend="autosched", options=options), R(5, 8)
    fast(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert {"aten::addmm", "gelu_5x8"} <= {event.key for event in profile.key_averages()}


def test_mistakes_in_exclude_and_schedules_are_named(untuned):
    model, x = two_blocks(), R(4, 8)
    with pytest.warns(UserWarning, match="option exclude: nothing in this call is named 'glue'; its tasks are addmm"):
        untuned(model, x, exclude=["glue", "gelu"])
    with pytest.warns(UserWarning, match="option schedules: nothing in this call is named 'mm_1'"):
        untuned(model, x, schedules={"mm_1": lambda sch: None})
    for options, message in [
        ({"exclude": 3}, "option exclude must be"),
        ({"exclude": Block()}, "this Block is no submodule"),
        ({"schedules": {"addmm_gelu_4x8x8": "fast"}}, "option schedules must be"),
        ({"schedules": {"addmm_gelu_4x8x8": lambda sch: sch.get_block("mm")}}, "addmm_gelu_4x8x8 does not apply"),
    ]:
        with pytest.raises(tas.AutoschedError, match=message):
            untuned(model, x, **options)


@pytest.mark.parametrize("as_trace", [False, True])
def test_a_given_schedule_is_used_unsearched_and_exported(as_trace, untuned, target, launches, tmp_path):
    def in_fives(sch):
        rows, *_ = sch.get_loops(sch.get_block("mm"))
        sch.parallel(sch.split(rows, [None, 5])[0])

    args = on_target(target, (R(7, 4), R(4, 3)))
    in_fives(sch := tas.Schedule(task := only_task(torch.mm, *args, target=target)))
    options = {"schedules": {task.name: sch.trace if as_trace else in_fives}, "trials": 8, "library": True}
    fast = untuned(torch.mm, *args, target=target, **options)
    fast.export(tmp_path / "kernels.json")
    served = untuned(torch.mm, *args, target=target, library=True, kernels=tmp_path / "kernels.json", strict=True)
    for tuned in (fast, served):
        launches.clear()
        torch.testing.assert_close(tuned(*args), torch.mm(*args))
        (row,) = tuned.report.to_dict()["tasks"]
        assert launches and row["trials"] == 0 and row["trace"] == sch.trace.as_python()
    assert "the option schedules gave its trace" in str(fast.report)


def test_compare_gives_each_kernels_error_and_times_and_changes_nothing(untuned, target):
    def step(x, w, cache, at):
        cache.index_copy_(0, at, (x @ w).softmax(-1))
        return (cache.atan() @ w.t()).tanh()

    def arguments(rows):
        return on_target(target, (R(rows, 6), R(6, 8), R(9, 8), torch.arange(rows)))

    fast, args = untuned(step, *arguments(3), target=target, dynamic=True), arguments(4)
    cache = args[2].clone()
    rows = tas.compare(fast, *args)
    assert {row.name for row in rows} == {task["name"] for task in fast.report.to_dict()["tasks"]} and len(rows) >= 2
    assert all(row.error < 1e-5 and row.kernel_us > 0 and row.operators_us > 0 for row in rows)
    assert torch.equal(cache, args[2]) and rows[0].name in str(rows)


def test_compare_blames_the_wrong_kernel_alone(untuned, monkeypatch):
    fast, call = untuned(two_blocks(), x := R(4, 8), freeze=True), substitution.Launcher.__call__

    def spoilt(launcher, *tensors, sizes=()):
        factor = 1.5 if launcher._calls[0][0].name.startswith("layer_norm") else 1
        return [result * factor for result in call(launcher, *tensors, sizes=sizes)]

    monkeypatch.setattr(substitution.Launcher, "__call__", spoilt)
    wrong, right = tas.compare(fast, x)
    assert (wrong.ops, wrong.count, wrong.error) == (("layer_norm",), 2, pytest.approx(0.5, abs=1e-4))
    assert right.error < 1e-5
    with pytest.raises(tas.AutoschedError, match="what optimize returned, not Sequential"):
        tas.compare(two_blocks(), x)


def test_a_tasks_name_tells_a_range_from_fixed_sizes_and_older_files_need_not(untuned, tmp_path, launches):
    fixed, ranged = (untuned(torch.sin, R(8), dynamic=dynamic) for dynamic in (False, True))
    assert [fast.report.to_dict()["tasks"][0]["name"] for fast in (fixed, ranged)] == ["sin_8", "sin_8_at_most"]
    ranged.export(file := tmp_path / "kernels.json")
    file.write_text(file.read_text().replace("sin_8_at_most", "sin_8"))
    tas.merge(file, tmp_path / "merged.sqlite")
    served = untuned(torch.sin, R(8), dynamic=True, kernels=file, strict=True)
    torch.testing.assert_close(served(x := R(5)), x.sin())
    assert launches
