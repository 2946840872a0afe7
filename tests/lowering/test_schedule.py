"""Handles, copies, errors and traces."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import matmul_task, only_task

import torch_autosched as tas
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.program import Program, define
from torch_autosched.lowering.ir.serialize import program_from_json, program_to_json
from torch_autosched.lowering.ir.signature import Signature


@pytest.fixture(scope="module")
def task():
    return matmul_task(8, 12, 16)


def tiled(task, seed=0, **settings):
    sch = tas.Schedule(task, seed, **settings)
    block = sch.get_block("mm")
    i, j, k = sch.get_loops(block)
    outer, inner = sch.split(j, factors=[None, sch.sample_categorical([2, 4, 8])])
    sch.split(k, sch.sample_perfect_tile(k, 2))
    sch.get_consumers(block)
    sch.sample_categorical(["unused"])
    sch.vectorize(inner)
    sch.annotate(sch.fuse(i, outer), "unroll_factor", 2)
    return sch


def test_the_nest_prints_as_loops(task):
    assert str(tas.Schedule(task).mod).splitlines() == [
        "def mm_8x12x16(input: float32[8, 16], mat2: float32[16, 12]) -> (mm: float32[8, 12]):",
        "    for i in range(8):",
        "        for j in range(12):",
        "            for k in range(16):",
        "                mm[i, j] += input[i, k] * mat2[k, j]  # block mm",
    ]


def test_python_and_json_rebuild_the_same_nest(task):
    original = tiled(task, seed=3)
    rebuilt = tas.Schedule(task, seed=99)
    exec(original.trace.as_python(), {"sch": rebuilt})
    data = json.loads(json.dumps(original.trace.as_json()))
    replayed = tas.Trace.from_json(data).apply(tas.Schedule(task, seed=99))
    assert str(rebuilt.mod) == str(replayed.mod) == str(original.mod)
    assert rebuilt.trace.as_json() == replayed.trace.as_json() == data


def test_a_seed_fixes_the_decisions(task):
    assert tiled(task, 1).trace == tiled(task, 1).trace
    assert len({str(tiled(task, seed).mod) for seed in range(8)}) > 2
    a, b = tas.Schedule(task, 1), tas.Schedule(task, 2)
    b.seed(1)
    assert a.fork_seed() == b.fork_seed() != a.fork_seed()


def test_one_decision_can_be_replaced(task):
    trace = tiled(task).trace
    step = next(step for step in trace if step.kind.name == "sample_categorical")
    for decision, width in enumerate([2, 4, 8]):
        assert f"vectorized({width})" in str(trace.with_decision(step, decision).apply(tas.Schedule(task)).mod)
    with pytest.raises(tas.ScheduleError, match="takes no decision"):
        trace.with_decision(0, 1)


def test_dead_instructions_are_dropped(task):
    sch = tiled(task)
    lean = sch.trace.simplified()
    assert len(lean) == len(sch.trace) - 2 and "unused" not in lean.as_python()
    assert str(lean.apply(tas.Schedule(task)).mod) == str(sch.mod)


def test_a_copy_is_independent_and_shares_handles(task):
    sch = tas.Schedule(task)
    i, _, _ = sch.get_loops(sch.get_block("mm"))
    before, twin = str(sch.mod), sch.copy()
    twin.split(i, [2, 4])
    assert str(sch.mod) == before != str(twin.mod)
    assert len(twin.trace) == len(sch.trace) + 1 and sch.get(i).extent == 8


def test_handles(task):
    sch = tas.Schedule(task)
    block = sch.get_block("mm")
    i, j, k = sch.get_loops(block)
    assert sch.get_sref(block).parent is sch.get_sref(k) is sch.get(k)
    sch.split(i, [2, 4])
    with pytest.raises(tas.ScheduleError, match="stale handle"):
        sch.parallel(i)
    sch.remove_rv(j)
    for use in (lambda: sch.get(j), lambda: tas.Schedule(task).unroll(k)):
        with pytest.raises(tas.ScheduleError, match="removed, or belongs to another schedule"):
            use()


def test_an_untraced_schedule_builds_the_same(task):
    untraced = tiled(task, traced=False)
    assert untraced.trace is None and tas.build(untraced).source == tas.build(tiled(task)).source


def test_error_levels(task):
    def message(level):
        sch = tas.Schedule(task, error_render_level=level)
        with pytest.raises(tas.ScheduleError) as caught:
            sch.parallel(sch.get_loops(sch.get_block("mm"))[2])
        return str(caught.value)

    assert message("none") == "parallel was refused"
    assert "would race" in message("fast") and "\n" not in message("fast")
    assert "            for k in range(16):\n            ^^^^^^^^^^^^^^^^^^^\n" in message("detail")


@tas.primitive(
    inputs={"loop": tas.Loop}, attrs_to_json=lambda a: str(a["ratio"]), attrs_from_json=lambda t: {"ratio": complex(t)}
)
def unroll_if_short(nest, loop, ratio):
    if loop.extent > abs(ratio):
        raise tas.Refusal("choose a shorter loop", loop)
    loop.kind = "unrolled"


@tas.primitive(inputs={"loop": tas.Loop})
def race(nest, loop):
    loop.kind = "parallel"


def test_a_users_primitive_traces_like_any_other(task):
    sch = tas.Schedule(task)
    i, _, k = sch.get_loops(sch.get_block("mm"))
    with pytest.raises(tas.ScheduleError, match="unroll_if_short: choose a shorter loop"):
        sch.unroll_if_short(k, 8j)
    sch.unroll_if_short(i, 8j)
    text = json.dumps(sch.trace.as_json())
    assert '"attrs": "8j"' in text
    assert "i in unrolled(8)" in str(tas.Trace.from_json(text).apply(tas.Schedule(task)).mod)


def test_debug_mode_catches_a_primitive_that_breaks_the_nest(task):
    sch = tas.Schedule(task, debug=True)
    with pytest.raises(tas.ScheduleError, match="reduced by a parallel loop"):
        sch.race(sch.get_loops(sch.get_block("mm"))[2])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("[{", "not a trace"),
        ({"kind": "split"}, "expected a list"),
        ([{"kind": "teleport", "inputs": [], "attrs": {}}], "unknown instruction 'teleport'"),
        ([{"kind": "unroll", "inputs": ["l7"], "attrs": {}}], "'l7' before any instruction defines it"),
        ([{"kind": "get_block", "inputs": [], "attrs": {"title": "mm"}}], "at instruction 0"),
    ],
)
def test_bad_json_names_its_cause(data, cause):
    with pytest.raises(tas.ScheduleError, match=cause):
        tas.Trace.from_json(data)


def test_a_trace_of_another_computation_is_refused(task):
    with pytest.raises(tas.ScheduleError, match="no block is named 'mm'"):
        tiled(task).trace.apply(tas.Schedule(only_task(torch.sin, torch.randn(4))))


def test_programs_round_trip_through_json():
    def function(x):
        return (x.sin().t().reshape(6, 10).half().float() + 0.1).softmax(-1)

    program = only_task(function, torch.randn(4, 15)).program
    data = json.loads(json.dumps(program_to_json(program)))
    assert [compute.body for compute in program_from_json(data).computes] == [c.body for c in program.computes]
    assert program_to_json(program_from_json(data)) == data


def test_the_debug_check_lets_a_run_time_size_stand_in_an_index(task):
    rows = Size("rows", 17, 1)
    x = Buffer.dense("x", (rows, 5), DType.float32)
    doubled = define("doubled", (rows, 5), lambda i, j: x[i, j] * 2)
    flipped = define("flipped", (rows, 5), lambda i, j: doubled.output[rows.index - 1 - i, j])
    program = Program("flip", (x,), (doubled, flipped), (flipped.output,))
    sch = tas.Schedule(replace(task, program=program, signature=Signature.of((x,))), debug=True)
    sch.compute_at(sch.get_block("doubled"), sch.get_loops(sch.get_block("flipped"))[0])
    assert "doubled[rows - " in str(sch.mod).partition("# block doubled")[0]
