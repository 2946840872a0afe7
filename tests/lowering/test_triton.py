"""What the interpreter cannot show is checked in the compiled code."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_matches, matmul_task, only_task
from torch._subclasses import FakeTensorMode

import torch_autosched as tas
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.backends.triton import internals
from torch_autosched.lowering.backends.triton.interpret import OutOfBounds
from torch_autosched.lowering.build import load, lower
from torch_autosched.search.space.default import default_schedule


def default_kernel(task):
    return tas.build(default_schedule(task))


def fake_cuda_task(function, *shapes, dtype=torch.float32, arch=None):
    with FakeTensorMode():
        args = tuple(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes)
        (task,) = tas.extract_tasks(function, args, arch=arch)
    return task


@pytest.mark.parametrize("dtype", [pytest.param(torch.float16, marks=pytest.mark.slow), torch.bfloat16])
def test_the_default_half_matmul_is_a_wgmma_pipeline(dtype):
    kernel = default_kernel(matmul_task(1024, 1024, 1024, "interpreter", dtype))
    ptx = kernel.stage("ptx")
    assert ".target sm_90" in ptx and "wgmma.mma_async" in ptx and "cp.async" in ptx
    (used,) = kernel.resources
    assert 0 < used.registers <= 255 and used.spill_bytes == 0 and 0 < used.shared_bytes <= 232_448


def test_every_stage_can_be_read():
    kernel = default_kernel(matmul_task(33, 20, 17, "interpreter"))
    expected = {"nest": "vectorized(", "source": "mask=", "triton": "tl.dot(", "ttir": "tt.dot", "ttgir": "ttg."}
    assert all(text in kernel.stage(stage) for stage, text in expected.items())
    with pytest.raises(tas.AutoschedError, match="use one of nest"):
        kernel.stage("c")


def test_tf32_follows_the_users_setting(request):
    assert "tf32" not in default_kernel(matmul_task(64, 64, 64, "interpreter")).stage("ptx")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    torch.compiler.reset()
    assert "tf32" in default_kernel(matmul_task(64, 64, 64, "interpreter")).stage("ptx")


def test_interpreting_leaves_no_trace_in_the_process():
    x = torch.randn(3, 40)
    assert_matches(default_kernel(only_task(torch.special.expit, x, target="interpreter"))(x), torch.sigmoid, x)
    assert "TRITON_INTERPRET" not in os.environ
    assert "ex2" in default_kernel(only_task(lambda a: a.softmax(-1), x, target="interpreter")).stage("ptx")


def test_the_interpreter_traps_an_access_out_of_bounds():
    lowered = default_kernel(only_task(torch.neg, torch.randn(100), target="interpreter")).lowered
    launch = replace(lowered.launches[0], source=lowered.launches[0].source.replace("< 100", "< 101"))
    x, y = torch.zeros(128), torch.zeros(128)
    with pytest.raises(OutOfBounds):
        load(replace(lowered, launches=(launch,)))([x.data_ptr(), y.data_ptr()], x.device)


def test_a_large_batch_stays_within_the_grid_limits():
    sch = default_schedule(
        only_task(torch.bmm, torch.empty(66000, 2, 2), torch.empty(66000, 2, 2), target="interpreter")
    )
    assert lower(sch.mod).launches[0].grid[1:] == (1, 1)
    sch = tas.Schedule(sch.task)
    sch.bind(sch.get_loops(sch.get_block("bmm"))[0], "blockIdx.y")
    with pytest.raises(tas.LoweringError, match="put the long loop on x"):
        tas.build(sch)


def test_too_much_shared_memory_is_refused_before_any_launch():
    sch = tas.Schedule(fake_cuda_task(torch.mm, (64, 1024), (1024, 64), dtype=torch.float16))
    block = sch.get_block("mm")
    i, j, k = sch.get_loops(block)
    outer, inner = sch.split(k, [None, 128])
    sch.reorder(outer, i, j)
    for loop in (i, j, inner):
        sch.vectorize(loop)
    sch.annotate(block, "num_stages", 8)
    with pytest.raises(tas.CompileError, match="smaller tiles or fewer stages"):
        tas.build(sch)


def test_offsets_past_two_billion_are_64_bit():
    kernel = default_kernel(fake_cuda_task(torch.neg, (3, 1 << 30)))
    assert "tl.int64" in kernel.source and "xi64>" in kernel.stage("ttir")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU decides the arch")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_fake_cuda_tensors_give_kernels_for_the_arch(arch):
    task = fake_cuda_task(lambda a, b: (a @ b).relu(), (256, 256), (256, 256), dtype=torch.bfloat16, arch=arch)
    assert task.target.kind == "cuda" and f".target {arch}" in default_kernel(task).stage("ptx")
    with pytest.raises(tas.AutoschedError, match="on one cuda device"):
        default_kernel(task)(*[torch.ones(256, 256, dtype=torch.bfloat16)] * 2)


def test_launch_arguments_match_the_compiled_signature(monkeypatch):
    lowered = default_kernel(
        fake_cuda_task(lambda x, w: (x * w).sum(), (1 << 20,), (1 << 20,), dtype=torch.half)
    ).lowered
    seen = []
    monkeypatch.setattr("torch_autosched.lowering.backends.triton.launch.require_launcher", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=77))

    def launcher(kernel):
        def launch(x, y, z, stream, *args):
            seen.append((kernel, (x, y, z), args, stream))

        return internals.Launcher(kernel, launch, ())

    monkeypatch.setattr(internals, "launcher", launcher)
    places = [(position, 256) for position in range(len(lowered.buffers))]
    backend_of(lowered.target).load([(lowered, places)])(
        [4096 * n for n in range(len(places))], torch.device("cuda", 0)
    )

    assert len(seen) == len(lowered.launches) == 2
    for (compiled, grid, args, stream), launch in zip(seen, lowered.launches):
        buffers = [lowered.buffers[(address - 256) // 4096] for address in args]
        assert stream == 77 and grid == launch.grid and compiled.metadata.num_warps == launch.num_warps
        assert compiled.src.signature == {f"{b.name}_ptr": f"*fp{b.dtype.bits}" for b in buffers}
        assert list(compiled.src.signature) == [f"{b.name}_ptr" for b in buffers]


def test_a_comparison_of_scalars_is_broadcast_as_a_bool():
    x, scalar = torch.randn(10, 5).relu(), torch.tensor(2.0)
    kernel = tas.build(default_schedule(only_task(torch.logical_xor, x, scalar, target="interpreter")))
    assert torch.equal(kernel(x, scalar), torch.logical_xor(x, scalar))
