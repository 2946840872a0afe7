import json
import warnings
from dataclasses import replace

import pytest
import torch
import triton
from fixture_model import build, choices, edit
from helpers import ROOT, assert_matches, matmul_task, run_python

import torch_autosched as tas
from torch_autosched.search.store.records import Verdict

UNEDITED_PROGRAM = """
import sys, torch, fixture_model
from pathlib import Path
model, args = fixture_model.build()
with torch.no_grad():
    torch.save(torch.compile(model, backend="autosched", options={"budget_s": 100})(*args), "result.pt")
children = [pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()]
report = sys.modules["torch_autosched"].report().to_dict()
print(report["trials"], report["generated_flop_share"], "lightgbm" in sys.modules, len(children))
"""


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.mark.slow
def test_a_fresh_process_serves_from_the_variable_alone(tuned, kernels, tmp_path):
    variables = {"TORCH_AUTOSCHED_KERNELS": str(kernels), "TORCH_AUTOSCHED_CACHE": str(tmp_path / "empty")}
    output = run_python("-c", UNEDITED_PROGRAM, cwd=tmp_path, PYTHONPATH=f"{ROOT}:{ROOT}/tests/formats", **variables)
    assert output.split() == ["0", "1.0", "False", "0"]
    assert torch.equal(torch.load(tmp_path / "result.pt"), tuned(*build()[1]))
    assert sorted(path.name for path in (tmp_path / "empty").iterdir()) == ["cpu", "drafts"]


def test_serving_repeats_the_choices_and_opens_no_database(tuned, kernels, database, launches):
    model, args = build()
    with warnings.catch_warnings(action="error", category=UserWarning):
        served = tas.optimize(model, args, kernels=kernels, strict=True, trials=50, database=database)
    assert torch.equal(served(*args), tuned(*args)) and launches
    assert choices(served.report) == choices(tuned.report) and not database.exists()
    served.export(again := kernels.with_name("again.json"))
    assert again.read_text() == kernels.read_text()


def test_library_winners_their_remainders_and_the_verdict_are_served(tmp_path, database, launches):
    def function(x, weight):
        return (x @ weight).tanh() + 1

    args, path = (torch.randn(32, 32).bfloat16(), torch.randn(32, 32).bfloat16()), tmp_path / "kernels.json"
    fast = tas.optimize(function, args, trials=0, database=database)
    fast.export(path)
    served = tas.optimize(function, args, kernels=path, strict=True)
    assert sorted(source for _, source, _ in choices(served.report)) == ["default", "library"]
    assert torch.equal(served(*args), fast(*args)) and len(launches) == 2
    forced = tas.optimize(function, args, kernels=path, strict=True, library=False)
    assert [source for _, source, _ in choices(forced.report)] == ["default"]

    session = served._autosched_wrapper.session
    fast.report.add_verdict(session.referee.key(session.graphs), Verdict(original_us=5, tuned_us=9))
    fast.export(path)
    assert torch.equal(tas.optimize(function, args, kernels=path)(*args), function(*args)) and len(launches) == 2


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda m, x: (m, x[:10]), {}, r"mat1 has shape \[10, 32\] here and \[24, 32\] in the file"),
        (lambda m, x: (m.bfloat16(), x), {}, "has dtype bfloat16 here and float32 in the file"),
        (lambda m, x: (m, x), {"target": "interpreter"}, "the device is Triton's interpreter here and cpu in the"),
        (lambda m, x: (m, x), {"freeze": True}, "freeze is True here and False in the file"),
        (lambda m, x: (m, x[:20]), {"dynamic": True}, r"dynamic=True(?s:.*)\[up to 32, 32\] here"),
        (lambda m, x: (torch.sin, x.float()), {}, r"no task in the file has its operators \(sin\)"),
    ],
)
def test_a_miss_says_what_differed(kernels, change, options, cause):
    model, (ids,) = build()
    model, ids = change(model, ids)
    with pytest.warns(tas.MissingKernelWarning, match=cause) as caught:
        served = tas.optimize(model, (ids,), kernels=kernels, **options)
    torch.testing.assert_close(served(ids), model(ids), rtol=2e-5, atol=2e-5)
    missing = [task["name"] for task in served.report.to_dict()["tasks"] if task["note"]]
    assert missing and all(name in str(caught.pop(tas.MissingKernelWarning).message) for name in missing[:1])
    assert "missing from the exported file" in str(served.report)
    with pytest.raises(tas.MissingKernelError, match=r"tuned\.json has no kernel for"):
        tas.optimize(model, (ids,), kernels=kernels, strict=True, **options)


def test_strict_raises_at_every_later_call_that_misses(kernels):
    model, (ids,) = build()
    served = tas.optimize(model, (ids,), kernels=kernels, strict=True)
    for _ in range(2):
        with pytest.raises(tas.MissingKernelError):
            served(ids[:10])
    with torch.enable_grad(), pytest.raises(tas.MissingKernelError, match=r"torch\.no_grad"):
        served(ids)
    assert_matches(served(ids), lambda ids: model(ids), ids)


def test_several_fixed_shapes_are_served_although_dynamo_makes_them_dynamic(tmp_path, launches):
    model, (ids,) = build()
    lengths, path = (24, 10, 17), tmp_path / "all.json"
    for length in lengths:
        tas.optimize(model, (ids[:length].clone(),), trials=0).export(tmp_path / f"{length}.json")
    tas.merge(sorted(tmp_path.glob("*.json")), path)
    served = torch.compile(model, backend="autosched", options={"kernels": path, "strict": True})
    for length in (*lengths, *lengths):
        launches.clear()
        assert_matches(served(ids[:length].clone()), lambda ids: model(ids), ids[:length])
        assert launches


def test_training_and_dynamic_shapes_are_served(tmp_path, launches):
    model, path = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Tanh()), tmp_path / "kernels.json"
    with torch.enable_grad():
        tas.optimize(model, (torch.randn(20, 16),), trials=0, dynamic=True).export(path)
        served, x = (
            tas.optimize(model, (torch.randn(20, 16),), kernels=path, strict=True, dynamic=True),
            torch.randn(27, 16),
        )
        ours, eagers = (torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (served, model))
    torch.testing.assert_close(ours, eagers)
    assert len(launches) >= 2


def test_one_operator_is_exported_and_served(tmp_path, database):
    task, path = matmul_task(24, 40, 56), tmp_path / "all.json"
    (result,) = tas.tune(task, trials=3, library=False, database=database)
    tas.export(path)
    (served,) = tas.tune(task, kernels=path, strict=True)
    assert (served.kernel.source, served.time_us, served.trials) == (result.kernel.source, result.time_us, 0)


def test_another_processors_traces_are_used_and_labelled(tuned, kernels):
    kernels.write_text(kernels.read_text().replace(" threads/", " threads/Another "))
    with pytest.warns(UserWarning, match="tuned on .*Another.* unmeasured here"):
        served = tas.optimize(*build(), kernels=kernels, strict=True)
    assert choices(served.report) == choices(tuned.report)
    for task in served.report.to_dict()["tasks"]:
        assert task["time_us"] is task["measured_on"] is None and "unmeasured here" in task["note"]


def _with_large_tiles(task):
    sch = tas.Schedule(task)
    i, j, k = sch.get_loops(block := sch.get_block("mm"))
    (io, ii), (jo, ji), (ko, ki) = (sch.split(loop, [None, size]) for loop, size in ((i, 128), (j, 128), (k, 64)))
    sch.reorder(io, jo, ko, ii, ji, ki)
    for loop in (ii, ji, ki):
        sch.vectorize(loop)
    sch.parallel(sch.fuse(io, jo))
    sch.annotate(block, "num_stages", 6)
    sch.annotate(block, "num_warps", 8)
    return sch


@pytest.fixture
def gpu_winner(tmp_path, database):
    """A schedule that fits sm_90's shared memory and not sm_86's, exported with a made-up time."""
    task = matmul_task(128, 128, 512, target="interpreter", dtype=torch.float16)
    schedule, store = _with_large_tiles(task), tas.SqliteDatabase(database)
    store.add_use(task, False)
    store.set_winner(task, tas.Winner("search", schedule.trace, 10.0, None, None))
    tas.merge(database, tmp_path / "gpu.json")
    return task, schedule.trace, tmp_path / "gpu.json"


def test_a_trace_is_checked_against_another_gpus_limits(gpu_winner):
    task, trace, path = gpu_winner
    with pytest.warns(UserWarning, match="unmeasured here"):
        (fitting,) = tas.tune(task, kernels=path, arch="sm_80")
    assert fitting.schedule.trace == trace and fitting.time_us is None
    with pytest.warns(tas.MissingKernelWarning, match="does not fit.*sm_86.*shared memory"):
        (refused,) = tas.tune(task, kernels=path, arch="sm_86")
    assert refused.schedule.trace != trace


def test_after_a_change_of_triton_the_old_winner_is_unmeasured_and_tried_first(gpu_winner, database, tmp_path):
    task, trace, path = gpu_winner
    assert task.target.triton == triton.__version__
    task = replace(task, target=replace(task.target, compiler="99.0"))
    with pytest.warns(UserWarning, match="unmeasured here, on interpreter/sm_90/triton 99.0"):
        served = tas.tune(task, kernels=path)
    for result in served + tas.tune(task, trials=0, database=database):
        assert result.schedule.trace == trace and result.time_us is None and result.tuned_on
    tas.tune(task, trials=2, start_from=path, database=tmp_path / "new.sqlite")
    _, second = tas.SqliteDatabase(tmp_path / "new.sqlite").records(task)
    assert second.trace == trace and second.measurement.time_us


def test_a_trace_that_is_illegal_on_its_own_target_is_the_files_fault(kernels):
    def unroll_everything(task):
        task["trace"] = json.loads(
            '[{"kind": "get_block", "inputs": [], "attrs": {"name": "addmm"}, "outputs": "b0"},'
            '{"kind": "get_loops", "inputs": ["b0"], "attrs": {}, "outputs": ["l1", "l2", "l3"]}]'
        ) + [{"kind": "unroll", "inputs": [loop], "attrs": {}} for loop in ("l1", "l2", "l3")]

    edit(kernels, unroll_everything)
    with pytest.raises(tas.ExportError, match=r"tuned\.json: task addmm.*unrolled more than"):
        tas.optimize(*build(), kernels=kernels)


def test_what_a_fixed_graph_computes_once_is_no_miss_in_the_dynamic_one(tmp_path, launches):
    def function(x):
        return (x + (torch.arange(x.shape[0])[:, None] * 2 >= 5)).tanh()

    inputs = [torch.randn(length, 12) for length in (6, 9)]
    for x in inputs:
        tas.optimize(function, (x,), trials=0).export(tmp_path / f"{len(x)}.json")
    tas.merge(sorted(tmp_path.glob("*.json")), tmp_path / "both.json")
    served = tas.optimize(function, (inputs[0],), kernels=tmp_path / "both.json", strict=True)
    for x in inputs * 2:
        assert_matches(served(x), function, x)
    assert len(launches) == 4


def test_strict_still_raises_past_the_recompile_limit(kernels):
    model, (ids,) = build()
    served = torch.compile(model, backend="autosched", dynamic=False, options={"kernels": kernels, "strict": True})
    with torch._dynamo.config.patch(recompile_limit=1):
        expected = served(ids)
        for length in (5, 6):
            with pytest.raises(Exception, match="recompile limit"):
                served(ids[:length])
        assert torch.equal(served(ids), expected)
    with pytest.warns(UserWarning, match="strict has no effect"):
        tas.optimize(model, (ids,), trials=0, strict=True)


_WITHOUT_A_COMPILER = """
import sys, warnings, torch, torch_autosched as tas
torch.set_grad_enabled(False)
function = lambda x: (x.sin() @ x.t()).softmax(-1)
for rows, options in [(6, {"kernels": sys.argv[1], "strict": True, "target": "cpu"}), (6, {}), (7, {})]:
    with warnings.catch_warnings(record=True, action="always") as warned:
        fast = tas.optimize(function, (x := torch.randn(rows, 8),), library=False, verbose=False, **options)
    torch.testing.assert_close(fast(x), function(x))
    report = fast.report.to_dict()
    print(report["target"], report["generated_flop_share"], sum("C compiler" in str(w.message) for w in warned))
"""


@torch.no_grad()
def test_without_a_compiler_the_cache_serves_and_else_pytorch(tmp_path):
    fast = tas.optimize(lambda x: (x.sin() @ x.t()).softmax(-1), (torch.randn(6, 8),), trials=0, library=False)
    fast.export(file := tmp_path / "kernels.json")
    lines = run_python("-c", _WITHOUT_A_COMPILER, file, CC="no-such-compiler").splitlines()
    assert [line.split()[:2] for line in lines] == [["cpu", "1.0"], ["cpu", "1.0"], ["cpu", "0.0"]]
    assert [int(line.split()[2]) for line in lines[:2]] == [0, 1]
