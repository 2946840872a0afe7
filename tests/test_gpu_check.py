"""The commands for a GPU machine, rehearsed."""

import json
import lzma
import sqlite3
import sys
import zlib
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from helpers import NoBuilder, run_simulated

import torch_autosched as tas
from benchmarks.gpu import check as gpu_check
from benchmarks.gpu import suite as gpu_suite
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.tuning import rebuild_prior
from torch_autosched.search.model import prior
from torch_autosched.search.space.default import default_schedule


@pytest.mark.slow
def test_the_gpu_check_goes_on_past_a_failure_and_saves_each_result(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "SEARCH_S", {"no such workload": 1} | gpu_check.SEARCH_S)
    monkeypatch.setattr(gpu_check, "SLACK_S", 600)
    output, saved, save = tmp_path / "check.json", [], gpu_check.machine.save
    monkeypatch.setattr(gpu_check.machine, "save", lambda r, path: saved.append(len(r["workloads"])) or save(r, path))
    monkeypatch.setattr(sys, "argv", ["", "--target", "cpu", "--size", "64", "--trials", "0", "--output", str(output)])
    with pytest.raises(SystemExit, match=r"These failed: no such workload\. See"):
        gpu_check.main()
    failed, *rows = json.loads(output.read_text())["workloads"].values()
    assert "KeyError" in failed["error"] and saved == [1, 2, 3, 4, 5, 6]
    assert all(row["eager_ms"] > 0 and row["tuned_ms"] > 0 for row in rows)


@pytest.mark.slow
@pytest.mark.gpu
def test_the_gpu_suite_resumes_and_keeps_its_measurements(tmp_path):
    """The rivals' steps are marked as failed, since Inductor would take a minute."""
    workloads = {"softmax": {step: {"error": "skipped"} for step in (*gpu_suite.RIVALS, "compare")}}
    workloads["softmax"]["autosched so far"] = 1000
    setup = gpu_suite.machine.description("cuda") | {"scale": 64}
    (tmp_path / "results.json").write_text(json.dumps(setup | {"workloads": workloads}))
    options = ["--scale", 64, "--trials", 3, "--budget", 600, "--longest-step", 2000, "--output", tmp_path]
    output = run_simulated("-m", "benchmarks.gpu.suite", "softmax", *options, SIM_DRY="1")
    assert "FAILED: inductor" in output and "invented" in output and "is finished" in output
    done = json.loads((tmp_path / "results.json").read_text())["workloads"]["softmax"]["autosched"]
    assert done["seconds"] > 1000 and set(done["us"]) == {"eager", "autosched", "copy"}
    (tmp_path / "unpacked").write_bytes(lzma.decompress((tmp_path / "measurements.sqlite.xz").read_bytes()))
    assert sqlite3.connect(tmp_path / "unpacked").execute("SELECT count(*) FROM measurements").fetchone() == (3,)


@pytest.mark.parametrize(("seconds", "longest_step", "is_finished"), [(0.01, 600, False), (600, 0.01, True)])
def test_a_slice_ends_on_time_and_a_step_that_hangs_is_given_up(seconds, longest_step, is_finished, tmp_path):
    settings = Namespace(workloads=["softmax"], output=tmp_path, seconds=seconds, longest_step=longest_step)
    assert gpu_suite.run_slice({"workloads": {}, "caches": tmp_path.name}, settings) == is_finished
    done = json.loads((tmp_path / "results.json").read_text())["workloads"]["softmax"]
    assert len(done) == 4 and "given up" in done["compare"]["error"] if is_finished else done["autosched so far"] > 0


def test_every_workload_is_tuned_before_most_meet_their_rivals():
    steps = gpu_suite.steps_in_order(list(WORKLOADS))
    assert len(set(steps)) == len(steps) == 4 * len(WORKLOADS) and steps[0] == ("bert", "autosched")
    assert steps.index(("attention_64", "autosched")) < steps.index(("gpt2", "max-autotune"))


def searched_on(hardware, database):
    """Four tasks, with made-up times."""

    class Runner:
        def run(self, task, kernels):
            return [tas.Measurement(10.0 + zlib.crc32(kernel.source.encode()) % 90, 0.0) for kernel in kernels]

    tasks = [tas.extract_tasks(torch.neg, (torch.empty(n << 12),), target="cuda")[0] for n in range(1, 5)]
    tasks = [replace(task, target=replace(task.target, hardware=hardware)) for task in tasks]
    parts = {"builder": NoBuilder(), "runner": Runner(), "search_strategy": tas.ReplayTrace()}
    tas.tune(tasks, trials=36, scheduler="round_robin", library=False, database=database, verbose=False, **parts)
    return tasks


def train_from_the_suites_folder(folder, database, monkeypatch):
    (folder / "measurements.sqlite.xz").write_bytes(lzma.compress(database.read_bytes()))
    monkeypatch.setattr(sys, "argv", ["", str(folder), "--output", str(folder), "--kept", str(folder / "kept")])
    rebuild_prior.main()


def test_what_the_suite_records_trains_a_prior(tmp_path, database, monkeypatch, request):
    tasks = searched_on("A made-up card", database)
    train_from_the_suites_folder(tmp_path, database, monkeypatch)
    (trained,) = tmp_path.glob("sm_90-*.gz")
    monkeypatch.setattr(prior, "prior_path", lambda name: trained)
    prior.packaged_trees.cache_clear()
    request.addfinalizer(prior.packaged_trees.cache_clear)
    assert prior.packaged_trees("sm_90").num_trees() and default_schedule(tasks[0])


def test_invented_times_reach_no_prior_no_other_gpu_and_no_other_database(tmp_path, database, monkeypatch):
    task = searched_on("Simulated H100", database)[0]
    with pytest.raises(SystemExit, match="holds no times from a real"):
        train_from_the_suites_folder(tmp_path, database, monkeypatch)

    real = replace(task, target=replace(task.target, hardware="NVIDIA H100"))
    assert tas.SqliteDatabase(database).winner(task) and not tas.SqliteDatabase(database).winners_elsewhere(real)

    tas.merge(database, tmp_path / "kernels.json")
    tas.merge([database, tmp_path / "kernels.json"], tmp_path / "users.sqlite")
    users = tas.SqliteDatabase(tmp_path / "users.sqlite")
    assert not (users.records(task) or users.winner(task) or users.uses())
