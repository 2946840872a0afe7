"""A database, an exported file and a package of each format version. The fixtures are never regenerated."""

import copy
import shutil
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import changed_models
import fixture_kernel
import pytest
import torch
from fixture_model import build, edited_package

import torch_autosched as tas
from torch_autosched.autotuning.call import Call
from torch_autosched.capture.substitutes import cross_entropy
from torch_autosched.exports import file
from torch_autosched.exports.merging import read_either
from torch_autosched.lowering.backends.cpu import backend as cpu_backend
from torch_autosched.lowering.backends.cpu.hardware import Cpu
from torch_autosched.lowering.backends.registry import target_of_key
from torch_autosched.lowering.build import load, lower
from torch_autosched.packages.file import FORMAT_VERSION as PACKAGE_VERSION
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.store import schema

FIXTURES = Path(__file__).with_name("fixtures")
DATABASES = [f"database-{version}.sqlite" for version in range(1, schema.FORMAT_VERSION + 1)]
EXPORTS = [f"kernels-{version}.json" for version in range(1, file.FORMAT_VERSION + 1)]
PACKAGES = [f"model-{version}.package" for version in range(1, PACKAGE_VERSION + 1)]


@pytest.fixture
def fixture(request, tmp_path):
    return Path(shutil.copy(FIXTURES / request.param, tmp_path))


@pytest.fixture
def wide_vectors(monkeypatch):
    """Some fixtures have tiles that need AVX-512's registers. On another processor the C compiler makes up for them."""
    monkeypatch.setattr(cpu_backend, "this_cpu", lambda capability, threads: Cpu(64, 32, threads))


@pytest.mark.parametrize("fixture", DATABASES + EXPORTS, indirect=True)
def test_each_winner_replays_on_its_stored_computation_and_is_right(fixture):
    entries = read_either(fixture).entries.values()
    assert sorted(entry.kind for entry in entries) == ["cpu"] * 3 + ["interpreter"] * 3
    for entry in entries:
        schedule = entry.schedule()
        lowered, (case,) = lower(schedule.mod), make_cases(schedule.task.program, "cpu")
        assert entry.generated_us and check(lowered, load(lowered), case) is None


@pytest.mark.parametrize("fixture", DATABASES, indirect=True)
def test_a_database_opens_whole(fixture):
    with closing(sqlite3.connect(fixture)) as connection:
        before = connection.execute("SELECT trace, time_us FROM measurements").fetchall()
    database = tas.SqliteDatabase(fixture)
    records = [(task, record) for task, _ in database.uses() for record in database.records(task)]
    assert len(before) >= 16 and {(r.trace_json, r.measurement.time_us) for _, r in records} == set(before)
    assert all(lower(r.trace.apply(tas.Schedule(task)).mod) for task, r in records if r.trace_json)


@pytest.mark.parametrize("fixture", DATABASES + EXPORTS, indirect=True)
def test_it_still_covers_its_model(fixture, tmp_path, launches):
    tas.merge(fixture, tmp_path / "served.json")
    model, args = build()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # it was tuned on other hardware
        served = tas.optimize(model, args, kernels=tmp_path / "served.json", strict=True, target="interpreter")
        torch.testing.assert_close(served(*args), model(*args))
    assert launches


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@torch.no_grad()
def test_it_serves_a_model_whose_tasks_have_changed_since(target, launches):
    options = {"kernels": FIXTURES / "kernels-1-changed-tasks.json", "strict": True, "target": target, "library": False}
    model, args = changed_models.build()
    with pytest.warns(UserWarning) as warned:
        served = tas.optimize(model, args, **options)
    (message,) = [str(warning.message) for warning in warned if "have changed" in str(warning.message)]
    assert "log2" in message and "group_norm" in message and "mm_relu" not in message and "start_from" in message
    torch.testing.assert_close(served(*args), model(*args))
    assert launches and served.report.to_dict()["generated_flop_share"] == 1
    for other in (changed_models.build(rows=13), changed_models.build(dtype=torch.float64)):
        with pytest.raises(tas.MissingKernelError):
            tas.optimize(*other, **options)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@torch.no_grad()
def test_it_serves_a_decoder_whose_fusions_have_changed_since(target, launches):
    model, args = changed_models.build_decoder()
    file = FIXTURES / "kernels-1-changed-fusions.json"
    with pytest.warns(UserWarning, match="have changed"):
        served = tas.optimize(model, args, kernels=file, strict=True, target=target, library=False)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.testing.assert_close((served(*ours), ours), (model(*theirs), theirs), rtol=1e-5, atol=1e-5)
    assert launches and served.report.to_dict()["generated_flop_share"] == 1


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@torch.no_grad()
def test_it_serves_a_range_whose_fusions_have_changed_since(target, launches):
    model, args = changed_models.build_residual()
    options = {"kernels": FIXTURES / "kernels-1-changed-ranges.json", "strict": True, "dynamic": True}
    with pytest.warns(UserWarning, match="have changed"):
        served = tas.optimize(model, args, target=target, library=False, **options)
    for x in (*args, torch.randn(8, 16, 16), torch.randn(2, 9, 16)):
        launches.clear()
        torch.testing.assert_close(served(x), model(x))
        assert launches
    with pytest.raises(tas.MissingKernelError):
        served(torch.randn(9, 40, 16))


@torch.no_grad()
def test_it_serves_a_model_whose_operators_have_kernels_since(launches, wide_vectors):
    options = {"kernels": FIXTURES / "kernels-1-changed-operators.json", "strict": True, "library": False}
    model, args = changed_models.build_messages()
    with pytest.warns(UserWarning, match="have changed"):
        served = tas.optimize(model, args, **options)
    torch.testing.assert_close(served(*args), model(*args))
    assert launches and not served.report.fallbacks
    with pytest.raises(tas.MissingKernelError):
        tas.optimize(*changed_models.build_messages(rows=13), **options)


@torch.no_grad()
def test_it_serves_a_model_whose_weights_stay_quantised_since(launches):
    options = {"kernels": FIXTURES / "kernels-1-changed-weights.json", "strict": True, "library": False, "freeze": True}
    model, args = changed_models.build_quantised()
    with pytest.warns(UserWarning, match="have changed"):
        served = tas.optimize(model, args, **options)
    torch.testing.assert_close(served(*args), model(*args))
    assert launches and not served.report.fallbacks
    with pytest.raises(tas.MissingKernelError):
        tas.optimize(*changed_models.build_quantised(rows=13), **options)


@torch.no_grad()
def test_it_serves_a_convolution_in_the_layout_that_the_file_has(launches, wide_vectors):
    model, args = changed_models.build_blur()
    options = {"kernels": FIXTURES / "kernels-1-changed-layout.json", "strict": True, "library": False}
    served = tas.optimize(model, args, **options)
    torch.testing.assert_close(served(*args), model(*args))
    (task,) = served.report.to_dict()["tasks"]
    assert launches and "clone" in task["ops"] and task["source"] == "search"


def test_it_serves_an_argmax_that_is_taken_in_blocks_since(launches):
    model, args = changed_models.build_greedy()
    with pytest.warns(UserWarning, match="have changed"):
        served = tas.optimize(
            model, args, kernels=FIXTURES / "kernels-1-changed-argmax.json", strict=True, library=False
        )
    assert torch.equal(served(*args), model(*args)) and launches


@pytest.mark.parametrize("held_bytes", [1 << 30, 256], ids=["whole loss", "loss in parts"])
def test_it_serves_a_training_step_whose_graphs_have_changed_since(launches, held_bytes, monkeypatch, wide_vectors):
    monkeypatch.setattr(cross_entropy, "MOST_HELD_BYTES", held_bytes)
    model, args = changed_models.build_learner()
    wanted = changed_models.training_step(model, *args)
    with pytest.warns(UserWarning, match="have changed"):
        served = tas.optimize(model, args, kernels=FIXTURES / "kernels-1-changed-training.json", strict=True)
    torch.testing.assert_close(changed_models.training_step(served, *args), wanted)
    assert launches


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize("fixture", PACKAGES, indirect=True)
@torch.no_grad()
def test_a_package_loads_and_its_kernels_can_be_rebuilt(fixture, is_foreign, tmp_path, launches):
    if is_foreign:
        fixture = edited_package(fixture, tmp_path / "foreign", lambda m: m["needs"]["instructions"].append("avx2048"))
    with warnings.catch_warnings(action="ignore"):  # this machine may be foreign to it anyway
        run = tas.load(fixture)
    model, _ = changed_models.build_residual()
    for x in (torch.randn(4, 20, 16), torch.randn(1, 7, 16), torch.randn(1, 1, 16)):
        launches.clear()
        torch.testing.assert_close(run(x), model(x))
        assert launches


@pytest.mark.parametrize("fixture", ["database-4.sqlite", "kernels-1-configs.json"], indirect=True)
def test_a_hand_written_kernel_still_finds_its_winner(fixture):
    (winner,), kernel = read_either(fixture).configs.values(), fixture_kernel.scale
    assert Call(kernel, fixture_kernel.arguments(), {}).case(target_of_key(winner.case.target)) == winner.case
    assert kernel.knobs.find(winner.config) in kernel.listed
