import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, run_python

import torch_autosched as tas
from torch_autosched.cli.main import main

SCRIPT = """
import torch
from torch import nn

def build(rows=16):
    print("a model may print")
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.LayerNorm(48)).eval(), (torch.randn(rows, 32),)

def wider():
    return build(20)

def mismatched():
    return build()[0], (torch.randn(3, 5),)

def bare():
    return build()[0]

def broken():
    raise KeyError("weights")

def different_when_compiled():
    model, args = build()
    return (lambda x: model(x) if torch.compiler.is_compiling() else model(x) + 1), args
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with `model.py`, and returns its output, or if it must fail, its last line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(SCRIPT)

    def run(line, fails=False):
        status, (output, errors) = main(line.split()), capsys.readouterr()
        assert status == fails and "Traceback" not in errors, errors
        return (
            errors[errors.index("torch-autosched: error:") :]
            if fails
            else json.loads(output)
            if "--json" in line
            else output
        )

    return run


def test_the_whole_workflow(cli, tmp_path):
    first = cli("tune model.py:build --trials 4 --no-library --json")
    second = cli("tune model.py:build --trials 2 --no-library --json -o tuned.json --html tuned.html")
    assert (first["trials"], first["reused"], second["trials"], second["reused"]) == (4, 0, 2, 4)

    assert cli("export -o all.json --sources kernels --json")["tasks"] == 2
    cli("export model.py:build --no-library -o own.json")
    assert (tmp_path / "all.json").read_text() == (tmp_path / "tuned.json").read_text()
    own, stored = (json.loads((tmp_path / name).read_text())["tasks"][0] for name in ("own.json", "all.json"))
    assert own["roofline_us"] == stored["roofline_us"] > 0  # the product's, though that run measured nothing
    assert len(list((tmp_path / "kernels").iterdir())) == 4
    for source in ("", "tuned.json", "own.json", "cache/measurements.sqlite", "model.py:build --no-library"):
        times = [task["time_us"] for task in cli(f"report {source} --json")["tasks"]]
        assert times == [task["time_us"] for task in second["tasks"]]
    assert "Times are measured on" in cli("report --html all.html")
    assert all("<svg" in (tmp_path / page).read_text() for page in ("all.html", "tuned.html"))

    assert cli("show addmm").strip() == second["tasks"][0]["trace"]
    assert "# block addmm" in cli("show addmm tuned.json --stage nest")
    assert "void entry(" in cli(f"show {second['tasks'][1]['key'][:8]} --stage c --json")["text"]
    assert "no stage 'ptx'" in cli("show addmm --stage ptx", fails=True)
    assert "addmm_gelu_16x48x32" in cli("show conv", fails=True)

    assert cli("doctor --clear-cache --json")["cache"]["cleared_bytes"] > 0
    assert cli("doctor --json")["cache"]["database_bytes"] > 0
    verified = cli("verify tuned.json model.py:build --json")
    assert verified["ok"] and verified["checked"] == 2 and verified["relative_error"] < 1e-5
    assert len(list((tmp_path / "cache" / "cpu").glob("*.so"))) >= 3
    assert "2 tasks are missing" in cli("verify tuned.json model.py:wider", fails=True)
    assert "results differ from eager's" in cli("verify tuned.json model.py:different_when_compiled", fails=True)

    timed = cli("bench model.py:build --kernels tuned.json --turns 2 --compile-mode off --json")
    assert list(timed["results"]) == ["eager", "torch-autosched"] and timed["measured_on"].startswith("cpu/")
    assert 0 < timed["results"]["torch-autosched"]["relative_error"] < 1e-5


@pytest.mark.slow
def test_verify_catches_a_wrong_kernel(cli, tmp_path, monkeypatch):
    cli("tune model.py:build --trials 0 -o tuned.json")
    (compiler := tmp_path / "cc").write_text("#!/bin/sh\nsed '/static void kernel/a return;' | gcc \"$@\"\n")
    compiler.chmod(0o755)
    failed = subprocess.run(
        [sys.executable, "-m", "torch_autosched", "verify", "tuned.json", "model.py:build"],
        env={**os.environ, "CC": str(compiler), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        input="",
    )
    assert failed.returncode == 1 and "wrong result" in failed.stdout and "2 kernels failed" in failed.stderr


def test_a_triton_tasks_stages(cli):
    cli("tune model.py:build --trials 2 --target interpreter")
    for stage, text in {"triton": "tl.dot(", "ttir": "tt.dot", "ttgir": "#ttg.", "ptx": ".target sm_90"}.items():
        assert text in cli(f"show addmm --stage {stage}")


def test_an_exported_program(cli):
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU(), torch.nn.LayerNorm(48)).eval()
    torch.export.save(torch.export.export(model, (torch.randn(16, 32),)), "model.pt2")
    assert cli("tune model.pt2 --trials 2 --no-library -o tuned.json --json")["generated_flop_share"] == 1
    assert cli("verify tuned.json model.py:build --json")["ok"]


@pytest.mark.slow
def test_an_exported_programs_ranges_are_tuned_verified_and_packaged(cli):
    model, rows = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU()).eval(), torch.export.Dim("rows", max=50)
    torch.export.save(torch.export.export(model, (torch.randn(6, 32),), dynamic_shapes=({0: rows},)), "model.pt2")
    tasks = cli("tune model.pt2 --trials 0 -o tuned.json --json")["tasks"]
    assert {task["name"] for task in tasks} == {"addmm_gelu_50x48x32_at_most", "addmm_gelu_48x32"}
    assert cli("verify tuned.json model.pt2 --json")["checked"] == 2
    assert "left untouched" in cli("package model.pt2 --trials 0 -o tuned.json", fails=True)
    assert cli("package model.pt2 --kernels tuned.json -o model.package --json")["bytes"]
    for x in (torch.randn(1, 32), torch.randn(50, 32)):
        torch.testing.assert_close(tas.load("model.package")(x), model(x))
    cli("tune model.pt2 --no-dynamic --trials 0 -o fixed.json")
    assert cli("verify fixed.json model.pt2 --json")["ok"]


@pytest.mark.slow
def test_a_hugging_face_model(cli):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=100, **sizes)).save_pretrained("bert")
    tasks = cli("tune bert --input 2x12 --input attention_mask=2x12 --trials 0 --json")["tasks"]
    assert "addmm_gelu_24x64x32" in [task["name"] for task in tasks]
    ranges = "--input 1..4x2..40 --input attention_mask=1..4x2..40"
    tasks = cli(f"tune bert {ranges} --trials 0 -o ranges.json --json")["tasks"]
    assert "addmm_gelu_160x64x32_at_most" in [task["name"] for task in tasks]
    cli(f"package bert {ranges} --kernels ranges.json -o bert.package")
    ids = torch.randint(100, (3, 17))
    assert tas.load("bert.package")(ids, torch.ones_like(ids))["last_hidden_state"].shape == (3, 17, 32)
    assert "has no input 'tokens'; it takes input_ids" in cli("tune bert --input tokens=2x12", fails=True)
    assert "fails on its inputs" in cli("tune bert --input 2x600", fails=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune absent.py:build", "there is no file absent.py"),
        ("tune model.py", "as in model.py:build"),
        ("tune model.py:biuld", "has no function 'biuld'"),
        ("tune model.py:bare", "must return (model, args)"),
        ("tune model.py:broken", "KeyError at model.py:20: 'weights'"),
        ("tune model.py:mismatched", "fails on its inputs: RuntimeError"),
        ("tune model.py:build --trials -1", "trials must be"),
        ("tune model.py:build --database model.py", "not a database"),
        ("tune model.py:build --input 1x2", "for Hugging Face models"),
        ("tune model.py:build -o model.py/kernels.json", "cannot write model.py/kernels.json"),
        ("tune some/model", "needs the shapes"),
        ("tune some/model --input ids=1xx2", "must look like"),
        ("tune some/model --input ids=9..2x4", "from the smaller size"),
        ("report", "run tune first"),
        ("report absent.json", "absent.json: No such file"),
        ("verify model.py model.py:build", "model.py: it is truncated, or is not JSON"),
        ("export", "say where to write"),
    ],
)
def test_a_mistake_gets_one_line(cli, line, cause):
    message = cli(line, fails=True)
    assert cause in message and message.count("\n") == 1


def test_doctor_fails_without_a_compiler(cli, monkeypatch):
    assert "triton" in cli("doctor")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in cli("doctor", fails=True)


@pytest.mark.parametrize("command", ["", "tune", "report", "show", "export", "verify", "bench", "doctor"])
def test_help_needs_no_torch(command):
    script = "import sys; sys.modules['torch'] = None; from torch_autosched.cli.main import main; main()"
    text = run_python("-c", script, *command.split(), "--help")
    assert "usage: torch-autosched" in text and (("--json" in text and "examples:" in text) or not command)


def test_a_models_choices_go_into_a_database_and_no_report_replaces_them(cli, tmp_path):
    assert cli("export model.py:build -o new.sqlite --json")["unmeasured"] == 2
    assert "2 of the 2 tasks were never measured" in cli("export new.sqlite -o new.json")
    for name in ("new.sqlite", "new.json"):
        before = (tmp_path / name).read_bytes()
        assert main(["report", name, "-o", name]) == 1 and (tmp_path / name).read_bytes() == before


def test_verify_checks_each_task_of_the_file(cli):
    for name in ("build", "wider"):
        cli(f"tune model.py:{name} --trials 0 -o {name}.json")
    cli("export build.json wider.json -o both.json")
    verified = cli("verify both.json model.py:build --json")
    assert (verified["tasks"], verified["tasks_in_file"], verified["checked"]) == (2, 4, 4)
