import doctest
import re

from helpers import ROOT

import torch_autosched as tas
from torch_autosched.lowering.schedule.instruction import KINDS
from torch_autosched.ops.catalogue import table


def test_the_primitives_page_is_true_and_complete():
    page = ROOT / "docs" / "primitives.md"
    outcome = doctest.testfile(str(page), module_relative=False)
    assert outcome.attempted and not outcome.failed
    headings = " ".join(re.findall(r"^### (.*)", page.read_text(), re.MULTILINE))
    built_in = {name for name, kind in KINDS.items() if kind.apply.__module__.startswith("torch_autosched.")}
    assert set(re.findall(r"`(\w+)\(", headings)) == built_in


def test_the_documented_trace_loads():
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "files.md").read_text(), re.DOTALL)
    assert tas.Trace.from_json(text).as_python().endswith("sch.split(l1, [None, v4])")


def test_the_table_of_operators_is_the_registrys():
    assert table() in (ROOT / "docs" / "models.md").read_text()
