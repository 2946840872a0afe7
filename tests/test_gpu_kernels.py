"""A slice of `benchmarks.gpu.kernels`: default schedules at real sizes, compiled for each preset."""

import functools

import pytest

import torch_autosched as tas
from benchmarks.gpu.kernels import ARCHS, on, shortcomings, tasks_of
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.space.default import default_schedule

tasks_of = functools.cache(tasks_of)


@pytest.mark.parametrize(
    ("workload", "marks"),
    [
        ("linear_gelu", ["wgmma.mma_async", "cp.async.bulk.tensor"]),
        ("skinny_silu", ["mma.sync", "cp.async"]),
        ("attention_128_causal", ["wgmma.mma_async", "cp.async", "ex2"]),
        ("residual_norm", ["ld.global.v4.b32", "st.global.v4.b32"]),
        ("swiglu", ["ld.global.v4.b32", "st.global.v4.b32"]),
    ],
)
def test_the_default_is_sound_on_sm_90(workload, marks):
    task = on("sm_90", tasks_of(workload)[0])
    kernel = tas.build(default_schedule(task))
    assert shortcomings(task, kernel) == []
    assert [mark for mark in marks if mark not in kernel.stage("ptx")] == []


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "sm_90"])
def test_a_matmul_fits_every_preset(arch):
    task = on(arch, tasks_of("linear_gelu")[0])
    (used,) = tas.build(default_schedule(task)).resources
    assert used.tensor_cores and 0 < used.shared_bytes <= task.target.gpu.shared_bytes


def test_a_kernel_that_spills_is_not_timed():
    sch = tas.Schedule(on("sm_90", tasks_of("softmax")[0]))
    trace = default_schedule(sch.task).trace
    warps = next(step.inputs[2] for step in trace if step.kind.name == "annotate" and step.inputs[1] == "num_warps")
    sizes = {n: 0 if step.outputs is warps else 2 for n, step in enumerate(trace) if step.kind.sampled}
    candidate = Candidate(trace.with_decisions(sizes).apply(sch))
    candidate.resources = tas.build(sch).resources
    assert "spills" in candidate.flaw
