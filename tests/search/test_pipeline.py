"""On a GPU, building, timing and proposing overlap. Stand-ins meet at barriers here, so no test depends on a time."""

import threading
import time
import zlib
from collections import Counter

import pytest
import torch
from helpers import NoBuilder

import torch_autosched as tas
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.measure.results import NO_ROOM

PATIENCE_S = 120


def tasks_for(target, count=3):
    pairs = ((torch.empty(64 * n, 256).half(), torch.empty(256, 128).half()) for n in range(1, count + 1))
    return [tas.extract_tasks(torch.mm, pair, target=target)[0] for pair in pairs]


class Runner:
    def run(self, task, kernels):
        return [tas.Measurement(100.0 + zlib.crc32(k.source.encode()) % 50 if k else 500.0, 0.0) for k in kernels]


@pytest.fixture
def tune(database):
    def tune(tasks, **options):
        parts = {"builder": NoBuilder(), "runner": Runner(), "search_strategy": tas.ReplayTrace()}
        return tas.tune(tasks, **{"database": database, "verbose": False, **parts, **options})

    return tune


def test_sixteen_builders_work_at_once_for_several_tasks_and_while_the_gpu_times(tune):
    all_building, has_timed, first = threading.Barrier(16, timeout=PATIENCE_S), threading.Event(), []

    class Builder:
        def concurrency(self):
            return 16

        def build(self, kernels):
            if not has_timed.is_set() and len(first) < 16:
                first.extend(kernel.launches[0].name for kernel in kernels)
                if all_building.wait():  # one goes on, and the others build until it has been timed
                    assert has_timed.wait(PATIENCE_S)
            return [tas.BuildResult(0.0) for _ in kernels]

    class Telling(Runner):
        def run(self, task, kernels):
            has_timed.set()
            return super().run(task, kernels)

    results = tune(tasks_for("cuda"), builder=Builder(), runner=Telling(), trials=40)
    assert len(set(first)) == 3 and sum(result.trials for result in results) == 40
    assert all(result.generated_us <= result.default_us < result.library_us for result in results)


def test_a_builder_that_may_not_be_thread_safe_gets_one_batch_at_a_time(tune):
    batches, in_use = [], threading.Lock()

    class Builder:
        def build(self, kernels):
            assert in_use.acquire(blocking=False)
            batches.append([kernel.source for kernel in kernels])
            in_use.release()
            return [tas.BuildResult(0.0) for _ in kernels]

    tune(tasks_for("cuda"), builder=Builder(), trials=40)
    built = Counter(source for batch in batches for source in batch)
    assert len(batches[0]) == 16 and len(built) == built.total() == 40  # the finalists are not built again


def test_a_strategy_of_the_users_own_hears_of_each_round_before_the_next(tune):
    steps = []

    class Own(tas.ReplayTrace):
        def propose(self, count):
            steps.append("propose")
            return super().propose(count)

        def notify_runner_results(self, candidates, results):
            steps.append("hear")

    tune(tasks_for("cuda", 1), search_strategy=Own(), trials=25)
    assert steps == ["propose", "hear"] * 3


def test_nothing_is_built_while_the_processor_times(tune):
    at_work = threading.Lock()

    class Builder:
        def build(self, kernels):
            with at_work:
                threading.Event().wait(0.02)
            return [tas.BuildResult(0.0) for _ in kernels]

    class Alone(Runner):
        def run(self, task, kernels):
            assert task.target.kind == "cuda" or not at_work.locked()
            return super().run(task, kernels)

    tasks = [*tasks_for("cuda", 2), *tasks_for("cpu", 2)]
    results = tune(tasks, builder=Builder(), runner=Alone(), trials=44, scheduler="round_robin")
    assert all(result.trials > 1 for result in results)


def test_a_fault_of_the_machine_in_the_background_stops_the_search(tune):
    class Failing:
        def build(self, kernels):
            raise MachineError("the disk is full")

    with pytest.warns(UserWarning, match="stops early: the disk is full"):
        assert tune(tasks_for("cuda", 1), builder=Failing(), trials=9)[0].trials == 0


def test_the_budget_ends_a_search_whose_builder_never_returns(tune):
    class Stuck:
        def build(self, kernels):
            threading.Event().wait(PATIENCE_S)

    assert tune(tasks_for("cuda", 1), builder=Stuck(), budget_s=1)[0].trials == 0


@pytest.mark.slow
def test_slow_builds_keep_neither_the_library_nor_the_finals_from_being_timed(tune, database, monkeypatch):
    """The default and all after the fourth never finish building, and the clock stands still until three are timed."""
    builds, skew, real = iter(range(1000)), [], time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: real + sum(skew))

    class Builder:
        def concurrency(self):
            return 16

        def build(self, kernels):
            threading.Event().wait(0 if next(builds) in (1, 2, 3) else PATIENCE_S)
            return [tas.BuildResult(0.0) for _ in kernels]

    class Telling:
        def run(self, task, kernels):
            if len(kernels) > 2:
                skew.append(100)  # the finals end the search
            return [tas.Measurement(100.0 if kernel else 60.0, 0.0) for kernel in kernels]

    class Counting(tas.SqliteDatabase):
        def add(self, task, record):
            super().add(task, record)
            if record.source == "search" and sum(r.source == "search" for r in self.records(task)) == 3:
                skew.append(999.99)

    (task,) = tasks_for("cuda", 1)
    (result,) = tune(task, builder=Builder(), runner=Telling(), database=Counting(database), budget_s=1000)
    assert (result.source, result.library_us, result.trials) == ("library", 60, 3) and len(skew) == 2


@pytest.mark.parametrize("full_for", [3, 1000])
def test_a_full_gpu_is_no_fault_of_a_candidate_or_of_the_library(tune, database, full_for, recwarn):
    calls = iter(range(1000))

    class Crowded(Runner):
        def run(self, task, kernels):
            is_full, results = next(calls) < full_for, super().run(task, kernels)
            return [tas.Measurement(None, 0, NO_ROOM) if is_full or not k else r for k, r in zip(kernels, results)]

    (task,) = tasks_for("cuda", 1)
    (result,) = tune(task, runner=Crowded(), trials=12)
    records = tas.SqliteDatabase(database).records(task)
    assert result.trials == len(records) and (result.trials >= 9 if full_for == 3 else not records) and not result.error
    assert any("out of memory" in str(warning.message) for warning in recwarn) == (full_for > 3)
