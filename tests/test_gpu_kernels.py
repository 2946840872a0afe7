"""A slice of `benchmarks.gpu.kernels`: default schedules at real sizes, compiled for each preset."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import torch_autosched as tas
from benchmarks.gpu import instructions
from benchmarks.gpu.kernels import ARCHS, on, shortcomings, tasks_of
from torch_autosched.lowering.backends.triton.compile import compile_launch, resources
from torch_autosched.lowering.ir.tree import walk
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.space.default import default_schedule

tasks_of = functools.cache(tasks_of)


@pytest.mark.parametrize(
    ("workload", "marks"),
    [
        ("linear_gelu", ["wgmma.mma_async", "cp.async.bulk.tensor"]),
        ("skinny_silu", ["mma.sync", "cp.async"]),
        ("attention_128_causal", ["wgmma.mma_async", "cp.async", "ex2"]),
        ("int8_4096", ["wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8", "cp.async.bulk.tensor"]),
        ("float8_4096", [".f32.e4m3.e4m3", "wgmma.mma_async", "cp.async.bulk.tensor"]),
        ("residual_norm", ["ld.global.v4.b32", "st.global.v4.b32"]),
        ("swiglu", ["ld.global.v4.b32", "st.global.v4.b32"]),
    ],
)
def test_the_default_is_sound_on_sm_90(workload, marks):
    task = on("sm_90", tasks_of(workload)[0])
    kernel = tas.build(default_schedule(task))
    assert shortcomings(task, kernel) == []
    assert [mark for mark in marks if mark not in kernel.stage("ptx")] == []


@pytest.mark.parametrize(("reduce", "height"), [(torch.sum, 8192), (torch.amax, 1024), (torch.softmax, 4096)])
def test_columns_are_reduced_side_by_side(reduce, height):
    with FakeTensorMode():
        matrix = torch.empty(height, 768, dtype=torch.bfloat16)
    (task,) = tas.extract_tasks(lambda x: reduce(x, 0), (matrix,), target="interpreter")
    task = on("sm_90", task)
    assert shortcomings(task, tas.build(default_schedule(task))) == []


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "sm_90"])
def test_a_matmul_fits_every_preset(arch):
    task = on(arch, tasks_of("linear_gelu")[0])
    (used,) = tas.build(default_schedule(task)).resources
    assert used.tensor_cores and 0 < used.shared_bytes <= task.target.gpu.shared_bytes


def test_specialised_warps_leave_shared_memory_for_an_epilogue_that_loads_tiles():
    def gradient(x, w, a, b, c, d):
        product = F.linear(x, w)
        inner = product * a * (1 - b * b) * 0.8
        return inner + inner * 0.04 * (c * c * 3) + product * d * 0.5

    with FakeTensorMode():
        shapes = [(8192, 768), (3072, 768), *[(8192, 3072)] * 4]
        args = tuple(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    (task,) = tas.extract_tasks(gradient, args, target="interpreter")
    task = on("sm_100", task)
    (used,) = tas.build(default_schedule(task)).resources
    assert used.tensor_cores and used.shared_bytes <= task.target.gpu.shared_bytes


def test_a_kernel_that_spills_is_not_timed():
    sch = tas.Schedule(on("sm_90", tasks_of("softmax")[0]))
    trace = default_schedule(sch.task).trace
    warps = next(step.inputs[2] for step in trace if step.kind.name == "annotate" and step.inputs[1] == "num_warps")
    sizes = {n: 0 if step.outputs is warps else 2 for n, step in enumerate(trace) if step.kind.sampled}
    candidate = Candidate(trace.with_decisions(sizes).apply(sch))
    candidate.resources = tas.build(sch).resources
    assert "spills" in candidate.flaw


def test_a_kernel_whose_wgmma_ptxas_serialises_is_not_timed():
    sch = default_schedule(on("sm_90", tasks_of("attention_128_causal")[0]))
    for loop in (node for node in walk(sch.state.root) if node.annotations.get("peel") == 2):
        loop.annotations["peel"] = 1  # the masked steps come last
    candidate = Candidate(sch)
    candidate.resources = Kernel(sch).resources
    assert "ptxas says" in candidate.flaw and "serialized" in candidate.flaw


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "tile", "warps"),
    [
        (F.scaled_dot_product_attention, [(4, 32, 4096, 128)] * 3, torch.float16, (128, 64), 8),
        (torch.mm, [(4096, 4096)] * 2, torch.float32, (128, 128, 32), 4),
    ],
    ids=["attention", "float32"],
)
def test_configs_that_were_measured_best_are_not_pruned(function, shapes, dtype, tile, warps):
    with FakeTensorMode():
        args = tuple(torch.empty(shape, dtype=dtype) for shape in shapes)
    (task,) = tas.extract_tasks(function, args, target="interpreter", arch="sm_80")
    trace = tas.RuleSpace().generate(task)[0].trace
    asked = next(step.inputs[2] for step in trace if step.kind.name == "annotate" and step.inputs[1] == "num_warps")
    sampled = [(position, step) for position, step in enumerate(trace) if step.kind.sampled]
    wanted = [*zip(sampled, tile), *((pair, warps) for pair in sampled if pair[1].outputs is asked)]
    decisions = {position: step.attrs["candidates"].index(value) for (position, step), value in wanted}
    sch = trace.with_decisions(decisions).apply(tas.Schedule(task))
    assert all(postproc.apply(sch) for postproc in tas.default_postprocs())


@pytest.mark.slow
@pytest.mark.parametrize("name", instructions.KERNELS)
def test_no_telling_kernel_spills_or_draws_a_warning(name):
    for lowered in instructions.lowered_kernels(name):
        for launch in lowered.launches:
            used = resources(kernel := compile_launch(lowered, launch))
            assert not used.spill_bytes and not used.warnings and "EXIT" in instructions.disassembled(kernel).whole


@pytest.mark.parametrize(("name", "load"), [("4_bits", "LDGSTS.E.BYPASS.128"), ("4_bits_decoding", "LDG.E.128")])
def test_4_bit_weights_are_read_128_bits_at_a_time(name, load):
    (lowered,) = instructions.lowered_kernels(name)
    (launch,) = lowered.launches
    code = instructions.disassembled(compiled := compile_launch(lowered, launch)).whole
    assert load in code and not any(one.startswith("LDG.E.U8") or one == "LDG.E.64" for one in code)
    assert not resources(compiled).spill_bytes
