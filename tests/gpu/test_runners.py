"""What a runner on a GPU survives, what it gives back, and which cards it uses."""

import json
import shlex
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from helpers import IS_SIMULATED, matmul_task, run_python, run_simulated
from triton.compiler import CompiledKernel

import torch_autosched as tas
from torch_autosched.lowering.build import lower, make_ready
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.measure import bench, runner_process
from torch_autosched.search.measure.results import NO_ROOM
from torch_autosched.search.measure.timing import Timing
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.targets.gpu import timer

pytestmark = pytest.mark.gpu


def edited(kernel, old, new):
    (launch,) = kernel.launches
    assert old in launch.source
    return replace(kernel, launches=(replace(launch, source=launch.source.replace(old, new)),))


@pytest.mark.slow
def test_only_an_error_that_sticks_to_the_context_restarts_the_runner():
    task = matmul_task(64, 64, 64, target="cuda")
    good, runner = lower(default_schedule(task).mod), tas.LocalRunner()

    def error_and_process(kernel, task=task):
        (result,) = runner.run(task, [kernel])
        process = runner._workers[0]._process
        return result.error, process.pid if process.is_running else None

    with runner.searching([task.target]):
        error, first = error_and_process(good)
        unlaunchable = replace(good, launches=(replace(good.launches[0], grid=(1, 1 << 20, 1)),))
        for kernel, reason in ((edited(good, "tl.dot(", "2 * tl.dot("), "wrong result"), (unlaunchable, "invalid arg")):
            problem, process = error_and_process(kernel)
            assert reason in problem and process == first and error is None
        problem, process = error_and_process(None, replace(matmul_task(target="cuda"), library=torch.inverse))
        assert problem.startswith("run failed: TypeError") and process == first

        problem, process = error_and_process(edited(good, "_ptr + (", "_ptr + (1 << 40) + ("))
        assert "illegal" in problem and process is None
        assert error_and_process(good)[0] is None
    assert not runner._workers[0]._process.is_running and torch.ones(4, device="cuda").sum() == 4


def test_all_of_a_tasks_kernels_are_timed_alike_on_cold_weights(monkeypatch):
    layer = torch.nn.Linear(64, 64).cuda().eval()
    (task,) = tas.extract_tasks(layer, (torch.randn(16, 64, device="cuda"),))
    weights, library, recorded, capture = [], task.library, [], timer.captured

    def noting(*inputs):
        weights.append((inputs[task.weights[-1]].data_ptr(), inputs[1].data_ptr()))
        return library(*inputs)

    monkeypatch.setattr(timer, "captured", lambda call: recorded.append(call) or capture(call))
    table = bench.Bench(replace(task, library=noting))
    outcomes = table.measure([lower(default_schedule(task).mod), None])
    assert all(isinstance(outcome, Timing) for outcome in outcomes) and len(recorded) == 2
    in_graph = weights[len(weights) // 2 :]  # after the same calls as a warm-up
    assert [len(set(column)) for column in zip(*in_graph)] == [len(in_graph), 1] == [32, 1]


@pytest.mark.skipif(not IS_SIMULATED, reason="it would leave this process's allocator in a capture")
def test_a_failed_capture_ends_the_process():
    task = replace(matmul_task(16, 16, 16, target="cuda"), library=lambda a, b: a.sum().item())
    with pytest.raises(tas.AutoschedError, match=r"context was lost.*is capturing"):
        bench.Bench(task).measure([None])


@pytest.mark.parametrize(
    "message", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"]
)
def test_a_library_without_room_does_not_spoil_the_others_comparison(message):
    def lacking(*inputs):
        raise RuntimeError(message)

    task = replace(matmul_task(16, 16, 16, target="cuda"), library=lacking)
    generated, library = bench.Bench(task).measure([lower(default_schedule(task).mod), None])
    assert generated.us > 0 and library.startswith(NO_ROOM)


def test_a_runner_that_fills_the_card_itself_makes_room_and_tries_again(monkeypatch):
    monkeypatch.setattr(runner_process.child, "_parent", Mock())
    monkeypatch.setattr(runner_process, "_benches", {})
    earlier, task, later = (matmul_task(16, 16, depth, target="cuda") for depth in (16, 32, 48))

    def lacking_beside_others(*inputs):
        if earlier.identity in runner_process._benches:
            raise torch.OutOfMemoryError
        return torch.mm(*inputs)

    with torch.no_grad():  # the runner turns gradients off, which must not outlast this test
        runner_process.measure(earlier, [None], None, 60)
        (outcome,) = runner_process.measure(replace(task, library=lacking_beside_others), [None], None, 60)
        assert outcome.us > 0 and list(runner_process._benches) == [task.identity]
        monkeypatch.setattr(runner_process, "_KEPT_SHARE_OF_A_GPU", 0)
        runner_process.measure(later, [None], None, 60)
        assert list(runner_process._benches) == [later.identity]


def test_a_frozen_kernel_is_timed_without_its_preparation():
    layer = torch.nn.Linear(32, 32, bias=False).cuda().eval()
    (task,) = tas.extract_tasks(layer, (torch.randn(16, 32, device="cuda"),), freeze=True)
    sch = tas.Schedule(task)
    sch.cache_read(sch.get_block("mm"), 1, "global")
    for block in (sch.get_block(block.name) for block in sch.state.blocks):
        for loop in sch.get_loops(block):
            sch.vectorize(loop)
    assert (kernel := lower(sch.mod)).preparation and bench.Bench(task).measure([kernel])[0].us > 0


@pytest.mark.parametrize(
    ("error", "raised"),
    [(subprocess.CalledProcessError(1, "gcc"), MachineError), (RuntimeError("out of memory"), RuntimeError)],
)
def test_a_launcher_that_cannot_be_built_for_one_signature_is_the_machines_fault(error, raised, monkeypatch):
    kernel = tas.build(default_schedule(matmul_task(16, 16, 80, target="cuda")))
    monkeypatch.setattr(CompiledKernel, "_init_handles", Mock(side_effect=error))
    with pytest.raises(raised):
        make_ready(kernel.lowered)


def test_another_gpus_arch_is_refused():
    other = "sm_80" if torch.cuda.get_device_capability() != (8, 0) else "sm_90"
    with pytest.raises(tas.AutoschedError, match=f"{other}' cannot run on this"):
        tas.optimize(torch.sin, (torch.ones(4, device="cuda"),), arch=other, trials=0)


THREE_CARDS = """
import json, pickle, subprocess, sys, warnings, torch, torch_autosched as tas
from simulated_gpu import card
from torch_autosched.session import verdicts
from torch_autosched.search.targets.gpu.cards import gpus_for

holding = "import ctypes; ctypes.CDLL(None).cudaSetDevice(0); print(flush=True); input()"
neighbour = subprocess.Popen([sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
neighbour.stdout.readline()

def function(x):
    return torch.where(x > 0, x, torch.zeros((), device=x.device)).to(x.device, torch.half).softmax(-1)

x, locked, turn = torch.ones(64, 64, device="cuda:1"), [], verdicts.timing_turn_within
verdicts.timing_turn_within = lambda seconds, gpus: locked.append(gpus) or turn(seconds, gpus)
(task,) = tas.extract_tasks(function, (x,))
seen = {"runners": gpus_for(task.target), "names a card": b"cuda" in pickle.dumps(task.library)}
report = tas.optimize(function, (x,), trials=3, verbose=False).report.to_dict()
seen |= {"library": report["tasks"][0]["library_us"] > 0, "races": len(report["verdicts"]), "locked": locked}
seen |= {"waited for": [bool(count) for count in card.waits[:3]], "contexts": card.contexts[:3]}
seen["held by others"] = [card.is_used_by_others(gpu) for gpu in (1, 2)]
neighbour.kill()

full = [torch.empty(torch.cuda.mem_get_info(gpu)[0] - (2 << 20), dtype=torch.uint8, device=gpu) for gpu in (0, 1, 2)]
with warnings.catch_warnings(record=True) as said:
    (result,) = tas.tune(task, trials=9, library=False, database="full.sqlite", verbose=False)
seen["when full"] = [result.trials, result.error, any("out of memory" in str(w.message) for w in said)]
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_a_model_on_the_second_of_three_cards_of_which_the_first_is_busy(tmp_path):
    assert json.loads(run_simulated("-c", THREE_CARDS, cwd=tmp_path, SIM_GPUS="3", SIM_DRY="1")) == {
        "runners": [1, 2],
        "names a card": False,
        "library": True,
        "races": 1,
        "locked": [[1], [1]],  # once for the race, and once to try CUDA graphs
        "waited for": [False, True, False],
        "contexts": [0, 1, 0],
        "held by others": [False, False],
        "when full": [0, None, True],
    }


WITHOUT_HEADERS = """
import os, warnings, pytest, torch, torch_autosched as tas

x = torch.ones(64, device="cuda")
with pytest.raises(tas.CompileError, match="Python's headers"):
    tas.optimize(torch.sin, (x,), target="cuda")
with warnings.catch_warnings(record=True) as said:
    fast = tas.optimize(torch.sin, (x,), trials=3, library=False, verbose=False)
assert torch.equal(fast(x), x.sin()) and any("search stops early" in str(w.message) for w in said)
assert not tas.SqliteDatabase().records(tas.extract_tasks(torch.sin, (x,))[0])

os.remove("no-headers")
fast = tas.optimize(torch.sin, (x,), trials=1, library=False, verbose=False)
torch.testing.assert_close(fast(x), x.sin())
print(fast.report.to_dict()["generated_flop_share"], fast.report.to_dict()["tasks"][0]["time_us"] > 0)
"""


@pytest.mark.slow
def test_missing_python_headers_are_no_fault_of_a_kernel(tmp_path):
    (marker := tmp_path / "no-headers").touch()
    (compiler := tmp_path / "cc").write_text(
        f"#!/bin/sh\n[ -e {shlex.quote(str(marker))} ] && echo 'Python.h: No such file' >&2 && exit 1\n"
        'exec gcc "$@"\n'
    )
    compiler.chmod(0o755)
    variables = {"CC": str(compiler), "TRITON_CACHE_DIR": str(tmp_path), "TORCH_AUTOSCHED_CACHE": str(tmp_path)}
    assert run_python("-c", WITHOUT_HEADERS, cwd=tmp_path, **variables).split() == ["1.0", "True"]


@pytest.mark.skipif(not IS_SIMULATED, reason="only the simulated GPU counts them")
def test_a_kernel_is_unloaded_with_its_last_user_where_triton_can():
    from simulated_gpu import card

    from torch_autosched.lowering.backends.triton import launch

    kernel = tas.build(default_schedule(matmul_task(16, 16, 48, target="cuda")))
    launch._bound.cache_clear()
    kernel(torch.ones(16, 48, device="cuda"), torch.ones(48, 16, device="cuda"))
    loaded = card.loaded_kernels.value
    del kernel
    launch._bound.cache_clear()
    assert card.loaded_kernels.value == loaded - hasattr(CompiledKernel, "__del__")
