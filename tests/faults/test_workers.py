"""Faults in a worker cost one trial and nothing else."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
from helpers import only_task
from sabotage import compiler, starting_with, wait_until

import torch_autosched as tas
from torch_autosched.lowering.build import compile_to_cache, lower
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.measure import bench
from torch_autosched.search.measure.checking.accuracy import STRAY_WRITE
from torch_autosched.search.measure.runner import shared_runner
from torch_autosched.search.measure.workers.pool import call
from torch_autosched.search.measure.workers.worker import Worker
from torch_autosched.search.space.default import default_schedule


def test_the_builder_reports_each_kernel(task):
    good, bad = tas.LocalBuilder(2).build([starting_with(task, ""), starting_with(task, "not C;")])
    assert good.error is None and good.elapsed_s > 0
    assert "build failed" in bad.error and "error" in bad.error


@pytest.mark.slow
def test_a_fault_among_finalists_is_the_culprits_alone(task):
    far_write = "((volatile char *)buffers[2])[1 << 20] = 0;"  # well past any margin
    kernels = [starting_with(task, statement) for statement in ("", far_write, "/* another */")]
    good, crashed, other = shared_runner().run(task, kernels)
    assert "Segmentation fault" in crashed.error and good.error is other.error is None
    assert 0 < good.time_us < good.elapsed_s * 1e6
    kernels[1] = starting_with(task, "((float *)buffers[0])[7] += 1;")  # an input of the next one
    assert [result.error for result in shared_runner().run(task, kernels)] == [None, STRAY_WRITE, None]


@pytest.mark.slow
def test_an_anchor_that_crashes_gets_no_candidate_blamed(task, tmp_path):
    fatal = f'int access(const char *, int); if (!access("{tmp_path}/now", 0)) *(volatile int *)8 = 0;'
    runner = tas.LocalRunner()
    assert runner.run(task, [starting_with(task, fatal)])[0].time_us
    (tmp_path / "now").touch()
    assert runner.run(task, [starting_with(task, "")])[0].time_us


def test_a_long_request_to_a_stopped_worker_does_not_block():
    worker = Worker()
    os.kill(call(lambda: [worker], os.getpid), signal.SIGSTOP)
    assert call(lambda: [worker], len, bytes(1 << 24)) == 1 << 24


def test_a_worker_follows_the_environment(monkeypatch):
    monkeypatch.setenv("CC", "first")
    worker = Worker()
    compiler_there = partial(call, lambda: [worker], os.getenv, "CC")
    assert compiler_there() == "first"
    monkeypatch.setenv("CC", "second")
    assert compiler_there() == "second"
    monkeypatch.delenv("CC")
    assert compiler_there() is None


def test_a_killed_ptxas_tries_again(tmp_path, cache, monkeypatch):
    (ptxas := tmp_path / "ptxas").write_text(
        f'#!/bin/sh\n[ "$1" != --version ] && mkdir {tmp_path}/once && kill -9 $$\n'
        f'exec {triton.knobs.nvidia.ptxas.path} "$@"\n'
    )
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    (task,) = tas.extract_tasks(torch.sin, (torch.randn(64),), target="cuda")
    assert compile_to_cache(lower(default_schedule(task).mod)) and (tmp_path / "once").exists()


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_runner_that_is_hit_from_outside_tries_again(task, tmp_path, blow):
    note = tmp_path / "running"
    waiting = f'int open(const char *, int, ...); if (open("{note}", 0301, 0600) >= 0) for (;;);'  # the first time
    runner = tas.LocalRunner(timeout_s=600)
    with ThreadPoolExecutor() as threads:
        trial = threads.submit(runner.run, task, [starting_with(task, waiting)])
        wait_until(note.exists)
        os.kill(runner._workers[0]._process.pid, blow)
        assert trial.result()[0].time_us


def test_a_builder_or_its_compiler_that_is_killed_tries_again(task, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("CC", compiler(tmp_path, {1: "kill -9 $$", 2: "kill -9 $PPID", "[4-6]": "kill -9 $PPID"}))
    retried, convicted = tas.LocalBuilder(1).build([starting_with(task, ""), starting_with(task, "/* another */")])
    assert retried.error is None and "3 times in a row" in convicted.error


def test_a_worker_that_cannot_start_is_no_fault_of_a_kernel():
    worker = Worker("no_such_module")
    with pytest.raises(MachineError, match="cannot start a worker process: the worker died: exit status 1"):
        call(lambda: [worker], abs, -1)


def test_a_new_process_takes_its_scale_from_the_anchor(task):
    first, second = (starting_with(task, statement) for statement in ("", "/* the same code */"))
    (new := bench.Bench(task)).adopt(bench.Anchor(first, 1e9))
    (timing,) = new.measure([second])
    assert timing.us > 1e6  # seconds, for a kernel of microseconds


def test_a_memory_format_reaches_the_runner_by_its_name():
    task = only_task(lambda x: x.contiguous(memory_format=torch.channels_last), torch.randn(2, 3, 4, 5))
    sent = pickle.dumps(task.library)
    assert b"_Format" in sent
    assert pickle.loads(sent)(torch.randn(2, 3, 4, 5))[0].is_contiguous(memory_format=torch.channels_last)
    (timed,) = tas.LocalRunner().run(task, [None])
    assert timed.time_us and not timed.error
