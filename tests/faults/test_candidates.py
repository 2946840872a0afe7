"""A bad candidate or compiler costs one trial, which is remembered and never chosen."""

import re

import pytest
import torch
from helpers import NoBuilder, assert_matches, matmul_task
from sabotage import compiler, inserting

import torch_autosched as tas
from torch_autosched.search.measure.runner import shared_runner

GREEDY = "for (;;) { volatile char *p = __builtin_malloc(1 << 26); for (int n = 0; n < 1 << 26; n += 4096) p[n] = 1; }"
FAULTS = [
    (inserting("*(volatile int *)8 = 0;"), "the worker died: Segmentation fault"),
    (inserting("for (;;);"), "run failed: timed out"),
    (inserting(GREEDY), "out of memory"),
    (inserting("((float *)buffers[2])[-1] = 0;"), "wrote outside its buffers"),
    (inserting("((float *)buffers[0])[7] += 1;"), "wrote outside its buffers"),  # an input, which later trials read
    (inserting("return;"), "nan instead of"),
    (inserting("{ static float zeros[48 * 80]; ((void **)buffers)[0] = zeros; }"), "0.0 instead of"),
    ("kill -SEGV $$", "build failed: .*Segmentation fault"),
    ("sleep 600", "build failed: timed out"),
    ("exit 0", "build failed: .*wrote no library"),
]


@pytest.mark.slow
def test_each_fault_is_one_failed_trial(task, tmp_path, cache, database, monkeypatch):
    cases = {number: command for number, (command, _) in enumerate(FAULTS, 2)}
    monkeypatch.setenv("CC", compiler(tmp_path, cases))
    parts = {"builder": tas.LocalBuilder(1, timeout_s=6), "runner": tas.LocalRunner(5, memory_bytes=200 << 20)}
    options = {"library": False, "early_stop": False, "database": database, **parts}
    (result,) = tas.tune(task, trials=len(FAULTS) + 3, **options)

    first, *failed, later, last = records = tas.SqliteDatabase(database).records(task)
    for record, (_, reason) in zip(failed, FAULTS, strict=True):
        assert record.measurement.time_us is None and re.search(reason, record.measurement.error)
    assert result.schedule.trace in [record.trace for record in (first, later, last) if record.measurement.time_us]
    assert later.measurement.time_us and last.measurement.time_us
    a, b = torch.randn(48, 80), torch.randn(80, 64)
    assert_matches(result.kernel(a, b), torch.mm, a, b)

    tas.tune(task, trials=4, seed_traces=[record.trace for record in failed], **options)
    assert len({record.fingerprint for record in tas.SqliteDatabase(database).records(task)}) == len(records) + 4


def test_a_task_whose_every_candidate_fails_stays_with_pytorch(tmp_path, cache, monkeypatch, launches):
    def function(x):
        return x.sin() * 2

    monkeypatch.setenv("CC", compiler(tmp_path, {"*": "echo 'internal compiler error' >&2; exit 4"}))
    x = torch.randn(64, 64)
    for trials in (3, 0):
        fast = tas.optimize(function, (x,), trials=trials, library=False)
        assert torch.equal(fast(x), function(x)) and not launches
        report = fast.report.to_dict()
        assert [task["source"] for task in report["tasks"]] == ["library"] and report["trials"] == trials
        assert all("internal compiler error" in fallback["reason"] for fallback in report["fallbacks"])
        assert "no generated kernel works" in " ".join(str(fast.report).split())

    def defaults():
        (task,) = tas.extract_tasks(function, (x,))
        return sum(record.source == "default" for record in tas.SqliteDatabase().records(task))

    tas.optimize(function, (x,), trials=1, library=False)
    assert defaults() == 1
    compiler(tmp_path, {})  # mended
    tas.optimize(function, (x,), trials=1, library=False)(x)
    assert defaults() == 2 and launches


@pytest.mark.parametrize("survivors", [0, 1])
def test_a_kernel_that_passed_once_and_fails_later_is_dropped(task, database, survivors):
    class Flaky:
        def __init__(self):
            self.sources = []

        def run(self, task, kernels):
            self.sources += [kernels[0].source] * (len(kernels) == 1)
            ranks = [self.sources.index(kernel.source) for kernel in kernels]
            fails = [len(self.sources) > 5 and len(kernels) > 1 and rank >= survivors for rank in ranks]
            return [
                tas.Measurement(None, 0.0, "wrong result") if fail else tas.Measurement(100.0 - rank, 0.0)
                for rank, fail in zip(ranks, fails)
            ]

    options = {"builder": NoBuilder(), "runner": Flaky(), "library": False, "database": database}
    (holder,) = tas.tune(task, trials=3, **options)
    (result,) = tas.tune(task, trials=3, **options)
    failed = [record.trace for record in tas.SqliteDatabase(database).records(task) if record.measurement.error]
    assert holder.schedule.trace in failed and len(failed) == 5 - survivors
    assert result.schedule.trace not in failed and tas.SqliteDatabase(database).best(task).trace not in failed


def test_a_candidate_that_failed_gets_another_trial_once_the_toolchain_has_changed(task, database, monkeypatch):
    class Failing:
        def run(self, task, kernels):
            return [tas.Measurement(None, 0.0, "run failed") for _ in kernels]

    def distinct_after_five_more():
        tas.tune(task, builder=NoBuilder(), runner=Failing(), library=False, database=database, trials=5)
        return len({record.fingerprint for record in tas.SqliteDatabase(database).records(task)})

    assert [distinct_after_five_more() for _ in range(2)] == [5, 10]
    monkeypatch.setenv("CC", "gcc -O2")
    assert distinct_after_five_more() < 14  # the default and the rules' best guesses come again


@pytest.mark.slow
def test_a_default_that_hangs_past_the_budget_is_not_run(tmp_path, cache, monkeypatch):
    task = matmul_task(16, 24, 56)
    shared_runner().run(task, [None])  # so that no time goes to its start
    monkeypatch.setenv("CC", compiler(tmp_path, {"*": inserting("for (;;);")}))
    (result,) = tas.tune(task, budget_s=4, library=False)
    assert result.source == "library" and "budget ran out" in result.error and not tas.SqliteDatabase().records(task)


def test_a_lucky_pass_does_not_undo_another_ranks_failure(task, database):
    options = {"builder": NoBuilder(), "library": False, "database": database, "trials": 1}

    class Failing:
        def run(self, task, kernels):
            return [tas.Measurement(None, 0.0, "wrong result")]

    class Lucky:
        def run(self, task, kernels):
            tas.tune(task, runner=Failing(), **options)
            return [tas.Measurement(1.0, 0.0)]

    (result,) = tas.tune(task, runner=Lucky(), **options)
    assert (result.source, result.error) == ("library", "wrong result")
