"""Faults in a worker cost one trial and nothing else."""

import pickle
from dataclasses import replace

import pytest
import torch
from helpers import matmul_task, only_task

import torch_autosched as tas
from torch_autosched.lowering.build import lower
from torch_autosched.search.space.default import default_schedule


@pytest.fixture(scope="module")
def task():
    return matmul_task()


def starting_with(task, statement):
    lowered = lower(tas.Schedule(task).mod)
    return replace(lowered, source=lowered.source.replace("int threads) {\n", f"int threads) {{\n{statement}\n"))


def test_the_builder_reports_each_kernel(task):
    good, bad = tas.LocalBuilder(2).build([starting_with(task, ""), starting_with(task, "not C;")])
    assert good.error is None and good.elapsed_s > 0
    assert "build failed" in bad.error and "error" in bad.error


def test_the_builder_gives_up_on_a_hung_compiler(task, tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\nsleep 600\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    (result,) = tas.LocalBuilder(1, timeout_s=0.5).build([starting_with(task, "")])
    assert "timed out" in result.error


def test_the_runner_survives_a_crash_and_a_hang(task):
    runner = tas.LocalRunner(timeout_s=3)
    kernels = [starting_with(task, statement) for statement in ("*(volatile int *)8 = 0;", "for (;;);", "return;", "")]
    tas.LocalBuilder().build(kernels)
    crashed, hung, lazy, good = (runner.run(task, [kernel])[0] for kernel in kernels)
    assert "Segmentation fault" in crashed.error and "timed out" in hung.error and "wrong result" in lazy.error
    assert crashed.time_us is hung.time_us is lazy.time_us is good.error is None
    assert 0 < good.time_us < good.elapsed_s * 1e6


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
