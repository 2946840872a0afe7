"""The fuzzer's quick slice, and that it can find a fault."""

from dataclasses import replace

import pytest
import torch

from fuzzer.drawing import draw_program
from fuzzer.running import PARTS, Fuzzer
from torch_autosched.ops import elementwise
from torch_autosched.ops.definition import DEFINITIONS

SEEDS = {"cpu": range(12), "interpreter": range(12, 15), "cuda": range(15, 17)}


def test_random_programs_agree_with_eager(target, database):
    fuzzer = Fuzzer(target, database)
    assert [found for seed in SEEDS[target] if (found := fuzzer.run(draw_program(seed), shrinks=False))] == []
    assert fuzzer.counts["programs that ran generated kernels"] == len(SEEDS[target])


def test_the_programs_reach_each_pass_and_fusion_rule(database):
    fuzzer = Fuzzer("cpu", database)
    for seed in range(100):
        fuzzer.extract(draw_program(seed))
        if all(fuzzer.counts[part] for part in PARTS):
            return
    pytest.fail(fuzzer.summary())


def test_a_wrong_definition_is_found_and_its_program_shrunk(database, monkeypatch):
    monkeypatch.setitem(DEFINITIONS, torch.ops.aten.tanh.default, None)
    elementwise.elementwise(torch.ops.aten.tanh.default)(lambda x: x)
    programs = (program for program in map(draw_program, range(999)) if len(program.steps) < 5)
    program = next(p for p in programs if p.steps[-1].source.endswith(".tanh()") and len(p.calls) == 2)
    found = Fuzzer("cpu", database).run(replace(program, modes=replace(program.modes, entry="compile")))
    assert "kind='values'" in found and found.split("def program")[1].count(" = ") == 1
