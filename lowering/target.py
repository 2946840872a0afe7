"""Where kernels run, and the limits that they must respect there."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.gpus import GPU_PRESETS, Gpu, gpu_of

TARGET_KINDS = ("cuda", "interpreter", "cpu")


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    vector_registers: int
    threads: int
    compiler_flags: tuple[str, ...] = ("-march=native",)
    multiplies_pairs: bool = False  # of bfloat16 values, in one instruction

    @property
    def lanes(self) -> int:
        """float32 values in one vector register."""
        return self.vector_bytes // 4


@dataclass(frozen=True)
class Target:
    """`hardware` names what times are measured on: the GPU, or for the other two kinds the processor."""

    kind: str
    hardware: str
    limits: Gpu | Cpu
    device_index: int = 0

    @property
    def is_triton(self) -> bool:
        return self.kind != "cpu"

    @property
    def device(self) -> str:
        return "cuda" if self.kind == "cuda" else "cpu"

    @property
    def gpu(self) -> Gpu:
        assert isinstance(self.limits, Gpu)
        return self.limits

    @property
    def cpu(self) -> Cpu:
        assert isinstance(self.limits, Cpu)
        return self.limits

    @property
    def key(self) -> str:
        """Times are comparable only between targets with the same key."""
        if isinstance(self.limits, Gpu):
            return f"{self.kind}/{self.limits.arch}/{self.hardware}"
        return f"cpu/{self.limits.vector_bytes * 8}-bit/{self.limits.threads} threads/{self.hardware}"


def make_target(kind: str, arch: str | None = None, device_index: int = 0) -> Target:
    """The target of that kind on this machine. Without a GPU, `cuda` stands for the preset `arch`."""
    import torch

    if kind not in TARGET_KINDS:
        raise AutoschedError(f"unknown target {kind!r}; use one of {', '.join(TARGET_KINDS)}")
    if kind == "cpu":
        return Target(kind, processor().name, _cpu(torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()))

    gpu, hardware = GPU_PRESETS["sm_90"], "no device"
    if torch.cuda.is_available():
        found: Any = torch.cuda.get_device_properties(device_index)
        gpu, hardware = gpu_of(found, bool(torch.version.hip)), found.name
        if kind == "cuda" and arch not in (None, gpu.arch):
            raise AutoschedError(f"arch={arch!r} cannot run on this {hardware}, which is {gpu.arch}")
    if arch not in (None, gpu.arch):
        if arch not in GPU_PRESETS:
            raise AutoschedError(f"unknown arch {arch!r}; use one of {', '.join(GPU_PRESETS)}")
        gpu = GPU_PRESETS[arch]
    return Target(kind, hardware if kind == "cuda" else processor().name, gpu, device_index)


def _cpu(capability: str, threads: int) -> Cpu:
    """PyTorch's own choice of instructions, which ATEN_CPU_CAPABILITY can lower."""
    if capability == "AVX512":
        return Cpu(64, 32, threads, multiplies_pairs="avx512_bf16" in processor().features.split())
    if capability == "AVX2":
        return Cpu(32, 16, threads, ("-march=native", "-mno-avx512f"))
    if platform.machine() == "x86_64":
        return Cpu(16, 16, threads)
    return Cpu(16, 32, threads, ("-mcpu=native",) if platform.machine() in ("aarch64", "ppc64le") else ())


@dataclass(frozen=True)
class Processor:
    name: str
    features: str


@cache
def processor() -> Processor:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    return Processor(fields.get("model name", platform.machine()), fields.get("flags") or fields.get("Features", ""))
