"""What only goes wrong on a real GPU, or at sizes that no test can run whole."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_matches, only_task
from torch._subclasses import FakeTensorMode

import torch_autosched as tas
from torch_autosched.lowering.backends.triton.gpus import GPU_PRESETS, gpu_with
from torch_autosched.lowering.build import compile_to_cache, load, lower
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.space.default import default_schedule


def last_programs(lowered, count):
    """The kernel, with only the last programs of its grid."""
    (launch,) = lowered.launches
    source = launch.source.replace("tl.program_id(0)", f"(tl.program_id(0) + {launch.grid[0] - count})")
    return replace(lowered, launches=(replace(launch, source=source, grid=(count, 1, 1)),))


@pytest.mark.parametrize("steps", [1, 4], ids=["an early return", "the end of a loop"])
def test_the_last_tiles_past_two_billion_elements(steps):
    size, tile = (1 << 31) + 1024 + 5, 1024
    with FakeTensorMode():
        example = torch.empty(size, dtype=torch.uint8)
    sch = tas.Schedule(only_task(torch.bitwise_not, example, target="interpreter"))
    (loop,) = sch.get_loops(sch.get_block("bitwise_not"))
    outer, programs, _, lanes = sch.split(loop, [None, 3, steps, tile])
    sch.parallel(sch.fuse(outer, programs))
    sch.vectorize(lanes)
    lowered = lower(sch.mod)
    assert re.search(r"if tl.cast\(\w+, tl.int64\)" if steps == 1 else r"_end = .*tl.int64", lowered.source)

    source, result = (torch.empty(size, dtype=torch.uint8) for _ in range(2))  # untouched pages take no memory
    source[-4096:], result[-4096:] = 1, 0
    load(last_programs(lowered, 9))([source.data_ptr(), result.data_ptr()], "cpu")
    assert (result[-4096:] == 254).all()


def test_a_long_index_into_a_small_tensor_is_64_bit():
    with FakeTensorMode():
        example = torch.empty(1 << 16, dtype=torch.int32)
    task = only_task(lambda x: (x[:, None] ^ x[:40_000]).amax(), example, target="interpreter")
    sch = tas.Schedule(task)
    sch.compute_inline(sch.get_block("bitwise_xor"))
    sch.vectorize(sch.split(sch.fuse(*sch.get_loops(sch.get_block("amax"))), [None, 1024])[1])
    assert "tl.int64" in lower(sch.mod).source


def test_the_barrier_before_a_peeled_loop_does_not_depend_on_either_half_running():
    def definition(op, x):
        doubled = op.stage("doubled", x.shape, lambda i, j: x[i, j] * 2)
        op.result(lambda i, k: doubled[i, 99 - k], over=[100])

    task = tas.define_task("total", definition, [torch.ones(4, 100)], [torch.ones(4)], target="interpreter")
    sch = tas.Schedule(task)
    rows, terms = sch.get_loops(sch.get_block("total"))
    steps, lanes = sch.split(terms, [None, 32])
    sch.compute_at(doubled := sch.get_block("total_doubled"), rows)
    sch.set_scope(doubled, 0, "global")
    for loop in (lanes, sch.get_loops(doubled)[-1]):
        sch.vectorize(loop)
    sch.annotate(steps, "peel", 1)
    kernel, x = tas.build(sch), torch.randn(4, 100)
    _, storing, *halves = kernel.source.split("        for ")
    assert len(halves) == 2 and "\n        tl.debug_barrier()" in storing and "barrier" not in "".join(halves)
    torch.testing.assert_close(kernel(x), 2 * x.sum(1))


def test_an_amd_gpus_limits_are_read_from_its_own_properties():
    rates = {"clock_rate": 2_100_000, "memory_clock_rate": 2_600_000, "memory_bus_width": 8192}
    counts = {"multi_processor_count": 304, "max_threads_per_multi_processor": 2048, "warp_size": 64}
    sizes = {"shared_memory_per_block": 65_536, "L2_cache_size": 32 << 20}
    gpu = gpu_with(SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", **rates, **counts, **sizes), is_amd=True)
    assert replace(gpu, memory_bytes_per_s=round(gpu.memory_bytes_per_s, -11)) == GPU_PRESETS["gfx942"]


def test_a_broken_assembler_is_no_fault_of_a_kernel(tmp_path, monkeypatch):
    (ptxas := tmp_path / "ptxas").write_text('#!/bin/sh\necho "release 12.8"\n[ "$1" = --version ]\n')
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    (task,) = tas.extract_tasks(torch.cos, (torch.randn(63),), target="cuda")
    with pytest.raises(MachineError, match="even an empty kernel"):
        compile_to_cache(lower(default_schedule(task).mod))


def test_a_loop_is_not_peeled_at_a_guard_that_holds_in_all_of_its_iterations_or_in_none():
    def windows(op, a):
        op.result(lambda j, k: a.padded([j + k], 0), over=[24])

    a = torch.randn(17)
    sch = tas.Schedule(tas.define_task("windows", windows, [a], [torch.empty(16)], target="interpreter"))
    lanes, taps = sch.get_loops(sch.get_block("windows"))
    outer, inner = sch.split(taps, [None, sch.sample_categorical([2])])
    sch.reorder(outer, inner, lanes)
    sch.vectorize(lanes)
    sch.annotate(inner, "peel", 1)
    assert_matches(tas.build(sch)(a), lambda a: a.flip(0).cumsum(0).flip(0)[:16], a)
