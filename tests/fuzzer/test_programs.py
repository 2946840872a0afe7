"""The fuzzer's quick slice, and that it can find a fault."""

import random
from functools import reduce

import pytest
import torch

from fuzzer.drawing import Builder, draw_program
from fuzzer.programs import Modes, Program
from fuzzer.running import PARTS, Fuzzer
from torch_autosched.ops import elementwise
from torch_autosched.ops.definition import DEFINITIONS

SEEDS = {"cpu": range(17, 29), "interpreter": range(12, 15), "cuda": range(15, 17)}


@pytest.mark.slow
def test_random_programs_agree_with_eager(target, database):
    fuzzer = Fuzzer(target, database)
    assert [found for seed in SEEDS[target] if (found := fuzzer.run(draw_program(seed), shrinks=False))] == []
    assert fuzzer.counts["programs that ran generated kernels"] == len(SEEDS[target])


@pytest.mark.slow
def test_the_programs_reach_each_pass_and_fusion_rule(database):
    fuzzer = Fuzzer("interpreter", database)  # some rules are only for targets where a launch costs much
    for seed in range(300):
        fuzzer.extract(draw_program(seed))
        if all(fuzzer.counts[part] for part in PARTS):
            return
    pytest.fail(fuzzer.summary())


def test_a_wrong_definition_is_found_and_its_program_shrunk(database, monkeypatch):
    monkeypatch.setitem(DEFINITIONS, torch.ops.aten.tanh.default, None)
    elementwise.elementwise(torch.ops.aten.tanh.default)(lambda x: x)
    modes = Modes()
    builder = Builder(random.Random(0), 0, modes)
    sources = ("{} * 2", "{}.flip(0)", "{}.tanh()", "{}.sum(1)")
    reduce(lambda value, source: builder.add(source.format(value)), sources, builder.input([[3, 4]] * 4, torch.float32))
    program = Program(0, modes, tuple(builder.inputs), tuple(builder.steps), ("v1", "v4"), calls=(0, 1))
    found = Fuzzer("cpu", database).run(program)
    assert "kind='values'" in found and found.split("def program")[1].count(" = ") == 1
