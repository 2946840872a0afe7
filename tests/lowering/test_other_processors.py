"""The generated C assumes neither x86 nor GCC. These run where a cross compiler and QEMU, or Clang, are installed."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from helpers import assert_matches, only_task
from torch.nn import functional as F

import torch_autosched as tas
from torch_autosched.lowering.backends.cpu.compile import FLAGS
from torch_autosched.lowering.backends.cpu.hardware import Cpu
from torch_autosched.lowering.build import lower
from torch_autosched.search.space.default import default_schedule

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
MAIN = """
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **sizes) {  // reads the buffers, runs the kernel, and writes them back
    void *buffers[count];
    for (int n = 1; n < count; n++) fread(buffers[n] = malloc(atol(sizes[n])), 1, atol(sizes[n]), stdin);
    entry(buffers + 1, 2);
    for (int n = 1; n < count; n++) fwrite(buffers[n], 1, atol(sizes[n]), stdout);
}
"""

on_arm = pytest.mark.skipif(not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)), reason="cannot run Arm code")
of_floats = pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: F.gelu(a @ b).tanh(), [(37, 29), (29, 53)]),
        (lambda a: a.log_softmax(-1), [(5, 77)]),
        (F.scaled_dot_product_attention, [(1, 2, 19, 8)] * 3),
    ],
)


def run_on_arm(task, args, folder, cpu):
    lowered = lower(default_schedule(replace(task, target=replace(task.target, limits=cpu))).mod)
    flags = [flag for flag in (*FLAGS, *cpu.compiler_flags) if flag != "-shared"]
    build = [CROSS_COMPILER, *flags, "-static", "-x", "c", "-", "-lm"]
    subprocess.run(build, input=lowered.source + MAIN, text=True, cwd=folder, check=True, capture_output=True)
    sizes, data = [b.span * b.dtype.bytes for b in lowered.buffers], b"".join(arg.numpy().tobytes() for arg in args)
    command = [EMULATOR, folder / "a.out", *map(str, sizes)]
    written = bytearray(subprocess.run(command, input=data, check=True, capture_output=True).stdout)
    result, (layout,) = torch.frombuffer(written, dtype=torch.uint8).split(sizes)[len(args)], lowered.outputs
    return result.clone().view(getattr(torch, layout.dtype.name)).as_strided(layout.shape, layout.strides)


@on_arm
@of_floats
def test_arm(function, shapes, tmp_path):
    args = [torch.randn(shape) for shape in shapes]
    assert_matches(run_on_arm(only_task(function, *args), args, tmp_path, Cpu(16, 32, 2, ())), function, *args)


@on_arm
def test_arms_dot_product(tmp_path):
    a, b = (torch.randint(-128, 128, (rows, 72), dtype=torch.int8) for rows in (19, 37))
    cpu = Cpu(16, 32, 2, ("-march=armv8.2-a+dotprod",), multiplies_quads="int8_quads")
    result = run_on_arm(only_task(lambda a, b: torch._int_mm(a, b.T), a, b), [a, b], tmp_path, cpu)
    assert torch.equal(result.long(), a.long() @ b.long().T)
    assert b"sdot" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "a.out"])


@of_floats
@pytest.mark.skipif(not shutil.which("clang"), reason="no Clang")
def test_clang(function, shapes, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    args = [torch.randn(shape) for shape in shapes]
    task = only_task(function, *args)
    unseen = replace(task.target.cpu, compiler_flags=("-march=native", "-DCLANG"))  # or GCC's binary may be loaded
    kernel = tas.build(default_schedule(replace(task, target=replace(task.target, limits=unseen))))
    assert_matches(kernel(*args), function, *args)
