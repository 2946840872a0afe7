"""A long sum is about as accurate as eager's, however it is scheduled."""

import random

import pytest
import torch
from helpers import on_target, only_task

import torch_autosched as tas
from torch_autosched.lowering.build import load, lower
from torch_autosched.lowering.codegen import sums
from torch_autosched.search.measure.checking.accuracy import check, make_cases

FEW_ROUNDINGS = 2e-6


def assert_accurate(kernel, function, *args, tolerance=FEW_ROUNDINGS):
    expected = function(*(arg.double() for arg in args))
    torch.testing.assert_close(kernel(*args).double(), expected, rtol=tolerance, atol=0)


def column_sums(x):
    return x.sum(0)


def by_hand(task, form):
    sch = tas.Schedule(task)
    block = sch.get_block("sum")
    if form == "panel":
        sch.cache_write(block, 0, "local")
    columns, rows = sch.get_loops(block)
    if form == "panel":
        strips, columns = sch.split(columns, [None, 8])
        sch.reverse_compute_at(sch.get_consumers(block)[0], strips)
    if form == "nested":
        rows, *_ = sch.split(rows, [None, 7, 5])
    if form == "unrolled":
        rows, inner = sch.split(rows, [None, 3])
        sch.unroll(inner)
    if form in ("through memory", "decomposed", "panel"):
        sch.reorder(rows, columns)
    else:
        sch.vectorize(columns)
    if form == "decomposed":
        sch.decompose_reduction(block, rows)
    return sch


@pytest.mark.parametrize("form", ["serial", "nested", "unrolled", "through memory", "decomposed", "panel"])
def test_on_the_cpu_in_registers_and_through_memory(form):
    x = torch.full((100_003, 16), 0.1) + torch.arange(16)
    kernel = tas.build(by_hand(only_task(column_sums, x), form))
    assert_accurate(kernel, column_sums, x)

    x[7, 0], x[9, 1], x[11, 1], x[13, 2], x[:, 3] = torch.inf, torch.inf, -torch.inf, torch.nan, 3e38
    torch.testing.assert_close(kernel(x), x.sum(0), equal_nan=True)


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["serial", "nested"])
def test_in_triton(form, target):
    x = torch.full((1203, 16), 0.1) + torch.arange(16)
    x[0], x[7, 0] = 2.0**19, torch.inf
    kernel = tas.build(by_hand(only_task(column_sums, x, target=target), form))
    # Each addition in the first block rounds the same way, which is the worst case. Unblocked, all 1,203 do.
    assert_accurate(kernel, column_sums, on_target(target, x), tolerance=sums.LONGEST_CHAIN * 2.0**-24)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_rolling_sum_rescales_what_it_has_set_aside(target):
    def log_softmax(x):
        return x.log_softmax(1)

    x = torch.linspace(0, 40, 2 * 1200).view(2, -1)  # the maximum grows at each step
    sch = tas.Schedule(only_task(log_softmax, x, target=target))
    for name in ("log_softmax_exp", "log_softmax_log"):
        sch.compute_inline(sch.get_block(name))
    steps, lanes = sch.split(sch.get_loops(sch.get_block("log_softmax_max"))[-1], [None, 4])
    sch.vectorize(lanes)
    sch.rolling_update(sch.get_block("log_softmax_sum"), steps)
    sch.vectorize(sch.get_loops(sch.get_block("log_softmax"))[-1])
    kernel = tas.build(sch)
    assert "carry" in kernel.source or "block_start" in kernel.source
    assert_accurate(kernel, log_softmax, x)


@pytest.mark.parametrize(
    ("function", "shapes", "tolerance"),
    [
        (lambda x: x.var(0), [(300_000, 16)], 1e-5),
        (lambda x: x.mean(1), [(3, 1_000_003)], FEW_ROUNDINGS),
        (torch.mm, [(8, 200_000), (200_000, 16)], FEW_ROUNDINGS),
    ],
    ids=["variance", "mean", "matmul"],
)
def test_in_schedules_that_the_rules_produce(function, shapes, tolerance):
    args = [torch.rand(shape) + 100 for shape in shapes]
    task, rng, built = only_task(function, *args), random.Random(0), 0
    spaces = tas.RuleSpace().generate(task)
    while built < 4:
        trace = rng.choice(spaces).trace
        try:
            sch = tas.Schedule(task, rng.getrandbits(31))
            kernel = tas.build(trace.with_decisions(dict.fromkeys(trace.decisions)).apply(sch))
        except (tas.ScheduleError, tas.LoweringError):
            continue
        assert_accurate(kernel, function, *args, tolerance=tolerance)
        built += 1


def test_the_accuracy_check_rejects_one_accumulator_for_all_the_terms(monkeypatch):
    task = only_task(column_sums, torch.empty(300_000, 16))
    cases = make_cases(task.program, "cpu")

    def problems():
        lowered = lower(by_hand(task, "serial").mod)
        return [problem for case in cases if (problem := check(lowered, load(lowered), case))]

    assert problems() == []
    monkeypatch.setattr(sums, "LONGEST_CHAIN", 1 << 30)
    assert len(problems()) == 1
