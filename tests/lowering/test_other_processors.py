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

pytestmark = pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: F.gelu(a @ b).tanh(), [(37, 29), (29, 53)]),
        (lambda a: a.log_softmax(-1), [(5, 77)]),
        (F.scaled_dot_product_attention, [(1, 2, 19, 8)] * 3),
    ],
)


@pytest.mark.skipif(not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)), reason="cannot run Arm code")
def test_arm(function, shapes, tmp_path):
    args = [torch.randn(shape) for shape in shapes]
    task = only_task(function, *args)
    lowered = lower(default_schedule(replace(task, target=replace(task.target, limits=Cpu(16, 32, 2, ())))).mod)
    build = [CROSS_COMPILER, *(flag for flag in FLAGS if flag != "-shared"), "-static", "-x", "c", "-", "-lm"]
    subprocess.run(build, input=lowered.source + MAIN, text=True, cwd=tmp_path, check=True, capture_output=True)
    spans, data = [buffer.span for buffer in lowered.buffers], b"".join(arg.numpy().tobytes() for arg in args)
    command = [EMULATOR, tmp_path / "a.out", *(str(4 * span) for span in spans)]
    written = bytearray(subprocess.run(command, input=data, check=True, capture_output=True).stdout)
    result, (layout,) = torch.frombuffer(written, dtype=torch.float32).split(spans)[len(args)], lowered.outputs
    assert_matches(result.as_strided(layout.shape, layout.strides), function, *args)


@pytest.mark.skipif(not shutil.which("clang"), reason="no Clang")
def test_clang(function, shapes, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    args = [torch.randn(shape) for shape in shapes]
    task = only_task(function, *args)
    unseen = replace(task.target.cpu, compiler_flags=("-march=native", "-DCLANG"))  # or GCC's binary may be loaded
    kernel = tas.build(default_schedule(replace(task, target=replace(task.target, limits=unseen))))
    assert_matches(kernel(*args), function, *args)
