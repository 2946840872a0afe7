"""Faults in a worker cost one trial and nothing else."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from helpers import matmul_task, only_task
from sabotage import compiler, starting_with, wait_until

import torch_autosched as tas
from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.measure import bench
from torch_autosched.search.measure.pool import call
from torch_autosched.search.measure.worker import Worker
from torch_autosched.search.space.default import default_schedule


def test_the_builder_reports_each_kernel(task):
    good, bad = tas.LocalBuilder(2).build([starting_with(task, ""), starting_with(task, "not C;")])
    assert good.error is None and good.elapsed_s > 0
    assert "build failed" in bad.error and "error" in bad.error


def test_a_crash_among_finalists_is_the_culprits_alone(task):
    far_write = "((volatile char *)buffers[2])[1 << 20] = 0;"  # well past any margin
    kernels = [starting_with(task, statement) for statement in ("", far_write, "/* another */")]
    good, crashed, other = tas.LocalRunner().run(task, kernels)
    assert "Segmentation fault" in crashed.error and good.error is other.error is None
    assert 0 < good.time_us < good.elapsed_s * 1e6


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
    (timing,) = bench.Bench(task).measure([second], bench.Anchor(first, 1e9))
    assert timing.us > 1e6  # seconds, for a kernel of microseconds


@pytest.mark.gpu
def test_a_sticky_cuda_error_restarts_only_the_runner():
    task = matmul_task(64, 64, 64, target="cuda")
    good = lower(default_schedule(task).mod)
    stray = replace(good.launches[0], source=good.launches[0].source.replace("_ptr + (", "_ptr + (1 << 40) + ("))
    runner = tas.LocalRunner()
    (failed,), (passed,) = (runner.run(task, [kernel]) for kernel in (replace(good, launches=(stray,)), good))
    assert "illegal" in failed.error and passed.time_us > 0
    assert torch.ones(4, device="cuda").sum() == 4


def test_a_memory_format_reaches_the_runner_by_its_name():
    task = only_task(lambda x: x.contiguous(memory_format=torch.channels_last), torch.randn(2, 3, 4, 5))
    sent = pickle.dumps(task.library)
    assert b"_Format" in sent
    assert pickle.loads(sent)(torch.randn(2, 3, 4, 5))[0].is_contiguous(memory_format=torch.channels_last)
    (timed,) = tas.LocalRunner().run(task, [None])
    assert timed.time_us and not timed.error
