import doctest
import re
from dataclasses import fields

import pytest
from helpers import ROOT

import torch_autosched as tas
from torch_autosched.lowering.schedule.instruction import KINDS
from torch_autosched.ops.catalogue import table
from torch_autosched.options import Options


def test_the_primitives_page_is_true_and_complete():
    page = ROOT / "docs" / "primitives.md"
    outcome = doctest.testfile(str(page), module_relative=False)
    assert outcome.attempted and not outcome.failed
    headings = " ".join(re.findall(r"^### (.*)", page.read_text(), re.MULTILINE))
    built_in = {name for name, kind in KINDS.items() if kind.apply.__module__.startswith("torch_autosched.")}
    assert set(re.findall(r"`(\w+)\(", headings)) == built_in


def test_the_architectures_walk_from_fx_to_triton_is_true():
    outcome = doctest.testfile(str(ROOT / "docs" / "architecture.md"), module_relative=False)
    assert outcome.attempted and not outcome.failed


def test_the_documented_trace_loads():
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "files.md").read_text(), re.DOTALL)
    assert tas.Trace.from_json(text).as_python().endswith("sch.split(l1, [None, v4])")


def test_the_table_of_operators_is_the_registrys():
    assert table() in (ROOT / "docs" / "models.md").read_text()


def test_the_code_on_seeing_and_steering_runs(launches):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "steering.md").read_text(), re.DOTALL))
    exec(code.replace("logging.INFO", "logging.NOTSET"), found := {})
    assert launches and "the option schedules gave its trace" in str(found["fast"].report)


def test_the_readmes_code_runs(tmp_path, monkeypatch, launches):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    code = "\n".join(block for block in blocks if "@triton.jit" not in block)  # that one runs among its own tests
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r"budget_s=\d+|trials=\d+", "trials=3, library=False", code), found := {})
    assert launches and found["result"].time_us and (tmp_path / "report.html").exists()
    assert found["served"].report.to_dict()["generated_flop_share"] == 1


@pytest.mark.slow
def test_the_training_recipe_runs(launches):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL)[1]
    exec(code.replace("budget_s=60", "trials=0"), found := {})
    assert launches and not found["fast"].report.fallbacks


def test_every_option_is_documented():
    page = (ROOT / "docs" / "options.md").read_text()
    assert set(re.findall(r"^\| `([a-z_]+)` \|", page, re.MULTILINE)) == {option.name for option in fields(Options)}


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)]


@pytest.mark.slow
def test_the_recipe_for_a_quantised_model_runs_generated_products(launches):
    pytest.importorskip("torchao")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "quantised.md").read_text(), re.DOTALL)[1]
    exec(code.replace("budget_s=10", "trials=0"), scope := {})
    assert launches and scope["fast"].report.to_dict()["generated_flop_share"] == 1
