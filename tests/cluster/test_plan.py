"""Who measures where, on machines that are only described."""

import threading
from dataclasses import replace

import pytest
import torch
from helpers import NoBuilder, matmul_task

import torch_autosched as tas
from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.lowering.backends.triton import compile as triton_compile
from torch_autosched.lowering.backends.triton.backend import CudaBackend
from torch_autosched.lowering.backends.triton.gpus import GPU_PRESETS
from torch_autosched.lowering.build import binaries, for_any_builder, install, is_cached, lower
from torch_autosched.lowering.ir.target import NO_DEVICE, Target
from torch_autosched.search.cluster.plan import Machine, Planner, suits
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.targets.gpu import cards


def gpu(name, arch="sm_90", triton="3.6.0", index=0):
    return Target(CudaBackend(), name, GPU_PRESETS[arch], index, triton)


@pytest.fixture
def cpu():
    target = make_target("cpu")
    return replace(target, limits=replace(target.cpu, threads=3))


@pytest.fixture
def machine(cpu):
    return replace(Machine.here([cpu]), cores=tuple((core, core + 8) for core in range(8)))


def test_runners_get_whole_cores_of_their_own_and_builders_the_rest(cpu, machine):
    seats = Planner([cpu]).seats(machine, 16, 0)
    assert [seat.cores for seat in seats if seat.runs] == [(0, 8, 1, 9, 2, 10), (3, 11, 4, 12, 5, 13)]
    assert sum(seat.cpus for seat in seats) == 16


@pytest.mark.parametrize("change", [{"processor": "Another"}, {"instructions": ("-march=nehalem",)}])
def test_another_processor_only_builds(cpu, machine, change):
    seats = Planner([cpu]).seats(replace(machine, **change), 4, 2)
    assert len(seats) == 4 and not any(seat.runs or seat.has_gpu for seat in seats)


def test_other_software_is_named(cpu, machine):
    assert Planner([cpu]).obstacle(machine) is None
    older = replace(machine, software={**machine.software, "compiler": "gcc 9.1.0"})
    assert "its compiler is gcc 9.1.0, not " in Planner([cpu]).obstacle(older)


def test_each_gpu_gets_a_runner_that_measures_only_for_its_like(machine):
    assert [seat.has_gpu for seat in Planner([gpu("H100")]).seats(machine, 3, 2)] == [True, True, False]
    offers = [gpu("H100"), gpu("H200"), gpu("A100", "sm_80"), gpu("H100", triton="3.7.0"), gpu(NO_DEVICE)]
    assert [suits(offer, gpu("H100")) for offer in offers] == [True, False, False, False, False]
    assert [suits(offer, gpu(NO_DEVICE)) for offer in offers] == [True, True, False, False, False]


def test_the_local_pool_has_every_like_gpu_unless_ranks_share_them(monkeypatch):
    names = ["H100", "A100", "H100", "H100"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(cards, "make_target", lambda kind, arch, index: gpu(names[index], index=index))
    assert [worker._placement.gpu for worker in tas.LocalRunner()._stations(gpu("H100", index=2))] == [2, 0, 3]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert [worker._placement.gpu for worker in tas.LocalRunner()._stations(gpu("H100", index=2))] == [2]


def test_a_wide_runner_gets_its_trials_at_once_and_the_finalists_in_one_run(database):
    together, runs = threading.Barrier(4, timeout=60), []

    class Wide:
        def width(self, task):
            return 4

        def run(self, task, kernels):
            runs.append(len(kernels))
            if len(runs) > 1 and len(kernels) == 1:
                together.wait()
            return [tas.Measurement(5.0, 0.0) for _ in kernels]

    parts = {"builder": NoBuilder(), "runner": Wide(), "search_strategy": tas.ReplayTrace()}
    (result,) = tas.tune(matmul_task(96, 128, 64), trials=17, library=False, database=database, **parts)
    assert result.trials == 17 and runs == [1] * 17 + [4]


def test_spelt_out_flags_give_the_very_binary_of_native_ones():
    kernel = lower(default_schedule(matmul_task(48, 64, 80)).mod)
    portable = for_any_builder(kernel)
    assert not any("native" in flag for flag in portable.target.cpu.compiler_flags)
    assert binaries(portable) == binaries(kernel)


def test_a_triton_binary_travels_between_caches(tmp_path, monkeypatch):
    (task,) = tas.extract_tasks(torch.sin, (torch.randn(512),), target="cuda")
    contents = binaries(kernel := lower(default_schedule(task).mod))
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(tmp_path))
    monkeypatch.setattr(triton_compile.triton, "compile", None)
    assert not is_cached(kernel)
    install(kernel, contents)
    assert triton_compile.compile_launch(kernel, kernel.launches[0]).asm["cubin"]
