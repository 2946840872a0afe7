"""Who gets the trials, when a search stops, and what it starts from. No test here times anything."""

import random
import re
import subprocess
import threading
import time
import zlib
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from helpers import NoBuilder, matmul_task
from torch._subclasses import FakeTensorMode

import torch_autosched as tas
from torch_autosched.lowering.backends.cpu import peaks
from torch_autosched.lowering.backends.cpu.hardware import Cpu
from torch_autosched.search.measure import bench, timing
from torch_autosched.search.measure.timing import Timing, time_calls
from torch_autosched.search.measure.workers.pool import call
from torch_autosched.search.measure.workers.waiting import OutOfTime, giving_up_at
from torch_autosched.search.measure.workers.worker import Worker
from torch_autosched.search.model import prior
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.space.transfer import adapted
from torch_autosched.search.targets.timer import Timer
from torch_autosched.search.tuning import scheduler
from torch_autosched.search.tuning.finals import finalists_seconds


class Scattered:
    """Each kernel takes between one and two times its task's arithmetic."""

    def __init__(self):
        self.trials = Counter()

    def time_us(self, task, kernel):
        return task.program.flops * (1 + zlib.crc32(kernel.source.encode()) / 2**32)

    def run(self, task, kernels):
        self.trials[task.name] += len(kernels) == 1
        return [tas.Measurement(self.time_us(task, kernel), 0.0) for kernel in kernels]


class Flat(Scattered):
    def time_us(self, task, kernel):
        return 100.0


@pytest.fixture
def tune(database):
    def tune(tasks, runner, **options):
        parts = {"builder": NoBuilder(), "runner": runner, "search_strategy": tas.ReplayTrace()}
        return tas.tune(tasks, **{"library": False, "database": database, "verbose": False, **parts, **options})

    return tune


@pytest.fixture(scope="module")
def task():
    return matmul_task(96, 128, 64)


@pytest.mark.parametrize(("policy", "trials"), [("gain", [1, 37]), ("round_robin", [19, 19])])
def test_rounds_go_where_the_model_spends_its_time(tune, task, policy, trials):
    rare, common = task, replace(matmul_task(64, 128, 96), count=1000)
    assert [r.trials for r in tune([rare, common], Scattered(), trials=38, scheduler=policy)] == trials


def test_a_task_that_no_longer_improves_stops(tune, task):
    assert tune(task, Flat(), trials=70)[0].trials == 1 + 48
    assert tune(task, Flat(), trials=60, early_stop=False)[0].trials == 60


def test_a_task_at_its_roofline_stops(tune, task):
    runner = Flat()
    runner.least_us = lambda task: 99.0
    assert tune(task, runner, trials=70)[0].trials == 1 + 12


def test_a_gpus_roofline_takes_only_weights_and_what_outgrows_the_cache_from_memory():
    def least_us(rows, weights):
        with FakeTensorMode():
            example = torch.empty(rows, 1024)
        (task,) = tas.extract_tasks(torch.neg, (example,), target="cuda")
        return tas.LocalRunner().least_us(replace(task, weights=weights)), task.program.bytes_moved / 3.35e6

    (warm, from_memory), (cold, _), (large, large_from_memory) = (
        least_us(2048, ()),
        least_us(2048, (0,)),
        least_us(1 << 18, ()),
    )
    assert 0 < warm < 0.3 * from_memory and cold == pytest.approx(from_memory / 2, rel=0.01)
    assert 0.95 * large_from_memory < large < large_from_memory


def test_the_roofline_is_measured_with_real_work(task):
    runner = tas.LocalRunner()
    assert runner.least_us(task) > 0 == runner.least_us(matmul_task(target="interpreter"))
    listing = subprocess.run(["objdump", "-d", peaks._library(task.target.cpu)._name], capture_output=True, text=True)
    assert len(re.findall(r"fmadd|fmla|mulps", listing.stdout)) >= task.target.cpu.vector_registers - 2


def test_the_budget_holds_on_a_simulated_clock(tune, task, monkeypatch):
    runner, now = Scattered(), [0.0]
    monkeypatch.setattr(scheduler.time, "monotonic", lambda: now[0])

    def time_us(task, kernel):
        now[0] += 0.1
        return 500.0

    runner.time_us = time_us
    results = tune([task, matmul_task(64, 128, 96)], runner, budget_s=8, early_stop=False)
    assert 7.2 <= now[0] <= 8.8 and all(result.trials > 1 for result in results)


def test_a_call_past_the_deadline_is_abandoned():
    with giving_up_at(time.monotonic() + 0.5), pytest.raises(OutOfTime):
        call(lambda: [Worker()], time.sleep, 1000)


def test_an_interrupted_search_leaves_its_best(tune, task):
    times = []

    def interrupt(task, candidates, results):
        times.extend(result.time_us for result in results)
        if min(times) < 0.9 * times[0]:
            raise KeyboardInterrupt

    runner = Flat()
    runner.time_us = lambda task, kernel: 100.0 - sum(runner.trials.values())
    with pytest.raises(KeyboardInterrupt):
        tune(task, runner, trials=100, callbacks=[interrupt])
    assert tune(task, Flat(), trials=0)[0].time_us == min(times) < times[0]


@pytest.mark.parametrize(
    ("generated_us", "library_us", "noise", "source"),
    [(1000, 1080, 0, "default"), (1000, 1080, 0.05, "library"), (30, 20, 0, "default"), (50, 20, 0, "library")],
)
def test_the_library_must_lose_by_more_than_the_noise_and_its_interruption(
    tune, task, generated_us, library_us, noise, source
):
    class Runner:
        def run(self, task, kernels):
            return [tas.Measurement(generated_us if kernel else library_us, 0.0, noise=noise) for kernel in kernels]

    assert tune(task, Runner(), trials=1, library=True)[0].source == source


def tile_of(schedule):
    return [loop.extent for loop in map(schedule.get, schedule.get_loops(schedule.get_block("mm")))][-2:]


class LikesOneTile(Scattered):
    def time_us(self, task, kernel):
        return 1.0 if "_acc[3][2]" in kernel.source else 2.0


def test_a_similar_task_starts_from_the_winner_of_another(tune, task):
    (donor,) = tune(task, LikesOneTile(), trials=120, early_stop=False)
    assert donor.time_us == 1.0
    other = matmul_task(100, 200, 72)
    (result,) = tune(other, LikesOneTile(), trials=2, search_strategy=tas.EvolutionarySearch())
    assert (result.default_us, result.time_us) == (2.0, 1.0) and tile_of(result.schedule) == tile_of(donor.schedule)


def test_an_unrelated_trace_is_not_adapted(task):
    sch = tas.Schedule(task)
    sch.unroll(sch.get_loops(sch.get_block("mm"))[0])
    assert adapted(sch.trace, [space.trace for space in tas.RuleSpace().generate(task)]) is None


@pytest.mark.slow
def test_the_model_carries_over_through_the_database(tune, task, database, monkeypatch):
    monkeypatch.setattr(prior, "packaged_trees", lambda name: None)  # or the trees must first unlearn all that it says

    class DislikesUnrolling(Scattered):
        def time_us(self, task, kernel):
            return 9.0 if re.search(r"unroll 4\s+for \(long k", kernel.source) else 1.0

    def in_favour(model):
        context = tas.TuneContext(unseen)
        trace = context.generate_design_spaces()[0].trace
        switch = next(n for n in trace.decisions if trace.instructions[n].attrs["candidates"] == [1, 2, 4])
        off, on = model.predict(unseen, [context.replay(trace.with_decision(switch, n)) for n in (0, 2)])
        return off - on

    def matmul(*sizes):
        """For one fixed processor, so that every machine draws the same schedules."""
        task = matmul_task(*sizes)
        return replace(task, target=replace(task.target, limits=Cpu(64, 32, 2)))

    unseen, stored = matmul(160, 320, 256), tas.SqliteDatabase(database)
    tune([matmul(128, 256, 256), matmul(192, 384, 320)], DislikesUnrolling(), trials=64, early_stop=False)
    model = scheduler._warm_model([tas.TuneContext(unseen)], stored)
    assert in_favour(model) > in_favour(tas.LightGbmModel()) + 0.5


def test_the_prior_is_for_real_measurements_only_and_shapes_the_default(monkeypatch):
    assert prior.packaged_trees("cpu") and not any(map(prior.packaged_trees, ["interpreter", "sm_90"]))
    tasks = [matmul_task(m, 640, 512) for m in (40, 200, 600)]
    learnt = [default_schedule(task).trace for task in tasks]
    monkeypatch.setattr(prior, "packaged_trees", lambda name: None)
    assert learnt != [default_schedule(task).trace for task in tasks]


def test_one_disturbed_comparison_sets_no_record(task, monkeypatch):
    comparisons = iter([[1000], [1000, 9000], [1010, 1000], [500, 1000], [510, 1000], [505, 1000]])
    monkeypatch.setattr(bench, "time_calls", lambda *_: [Timing(us, 0) for us in next(comparisons)])
    table = bench.Bench(task)
    assert [table._time_alone(lambda: 1e-3).us for _ in range(3)] == [1000, 1010, 510]


def test_timing_stops_once_more_runs_would_show_nothing_new():
    def runs_of(ratio, noise):
        rng, runs = random.Random(0), []

        def watch(seconds):
            runs.append(seconds)
            return seconds * rng.lognormvariate(0, noise)

        slow, fast = time_calls([partial(watch, ratio * 1e-4), partial(watch, 1e-4)], 100, is_settled)
        assert slow.us / fast.us == pytest.approx(ratio, rel=0.1)
        return len(runs) // 2

    is_settled = timing.has_a_winner
    with patch.object(timing, "_LEAST_SHARE", 0):
        assert runs_of(2, noise=0.03) <= 4 < 20 < runs_of(1.005, noise=0.03) < 200


def test_a_round_is_built_while_the_next_is_proposed_and_never_while_one_is_timed(tune, task):
    is_building, has_proposed, overlaps = threading.Event(), threading.Event(), []

    class Builder(NoBuilder):
        def concurrency(self):
            return 2

        def build(self, kernels):
            is_building.set()
            overlaps.append(has_proposed.wait(0.2))
            has_proposed.clear()
            is_building.clear()
            return super().build(kernels)

    class Strategy(tas.ReplayTrace):
        proposes_ahead = True

        def propose(self, count):
            if is_building.wait(0.2):
                has_proposed.set()
            return super().propose(count)

    class Runner(Scattered):
        def run(self, task, kernels):
            assert not is_building.is_set()
            return super().run(task, kernels)

    (result,) = tune(task, Runner(), builder=Builder(), search_strategy=Strategy(), trials=25, budget_s=60)
    assert result.trials == 25 and any(overlaps)


def test_weights_are_as_cold_as_their_model_leaves_them(task):
    def copies(model_bytes):
        return Timer(replace(task, model_weight_bytes=model_bytes)).copies_to_stay_cold(1 << 20, 1 << 40)

    assert [copies(8 << 20), copies(1 << 30), copies(None)] == [8, 64, 64]


def test_the_time_kept_for_finals_follows_what_the_runner_took():
    quiet, busy = ([5.0, *trials] for trials in ([0.01, 0.01, 0.02], [0.03, 0.06, 0.09]))
    assert finalists_seconds(quiet, is_on_host=True) < 0.06 < finalists_seconds(busy, is_on_host=True) < 1
    assert finalists_seconds([5.0], is_on_host=True) == 0  # that went into the references
    assert finalists_seconds(busy, is_on_host=False) == 0.03
