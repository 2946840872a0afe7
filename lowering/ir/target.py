"""Where kernels run, and the limits that they must respect there."""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch_autosched.lowering.backends.triton.gpus import GPU_PRESETS, Gpu, gpu_of, nearest_preset
from torch_autosched.lowering.errors import AutoschedError

TARGET_KINDS = ("cuda", "interpreter", "cpu")
NO_DEVICE = "no device"
SIMULATED = "Simulated "  # starts the name of a GPU whose times are invented, such as the one in the tests
_CPU_KEY = re.compile(r"cpu/(128|256|512)-bit/([1-9][0-9]{0,4}) threads/(.*)")
_TRITON_KEY = re.compile(r"(cuda|interpreter)/(sm_[0-9]{2,3}|gfx[0-9a-f]+)/(?:triton ([^/]*)/)?(.*)")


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
    triton: str = ""  # its version, since another makes other code of the same source

    @property
    def is_triton(self) -> bool:
        return self.kind != "cpu"

    @property
    def is_timed_apart(self) -> bool:
        """Whether its kernels run on other hardware than the compilers do, so that both can work at once."""
        return self.kind == "cuda"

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
            return f"{self.kind}/{self.limits.arch}/{f'triton {self.triton}/' * bool(self.triton)}{self.hardware}"
        return f"cpu/{self.limits.vector_bytes * 8}-bit/{self.limits.threads} threads/{self.hardware}"

    def likeness(self, key: str) -> int:
        """How well what was tuned for that key should suit this target. Its earlier parts count for more."""
        parts = zip(self.key.split("/", 3), key.split("/", 3))
        return sum(8 >> position for position, (ours, theirs) in enumerate(parts) if ours == theirs)


def is_simulated(key: str) -> bool:
    return f"/{SIMULATED}" in key


def is_target_key(text: str) -> bool:
    return bool(_CPU_KEY.fullmatch(text) or _TRITON_KEY.fullmatch(text))


def target_of_key(key: str) -> Target:
    """The limits of hardware that is not this machine's are those usual for its sort."""
    if found := _CPU_KEY.fullmatch(key):
        bits, threads, here = int(found[1]), int(found[2]), make_target("cpu").cpu
        cpu = here if 8 * here.vector_bytes == bits else Cpu(bits // 8, 32 if bits == 512 else 16, threads)
        return Target("cpu", found[3], replace(cpu, threads=threads))
    if found := _TRITON_KEY.fullmatch(key):
        kind, arch, triton, hardware = found.groups("")
        return Target(kind, hardware, replace(nearest_preset(arch), arch=arch), triton=triton)
    raise AutoschedError(f"{key!r} is not a target's key")


def make_target(kind: str, arch: str | None = None, device_index: int = 0) -> Target:
    """The target of that kind on this machine. Without a GPU, `cuda` stands for the preset `arch`."""
    import torch

    if kind not in TARGET_KINDS:
        raise AutoschedError(f"unknown target {kind!r}; use one of {', '.join(TARGET_KINDS)}")
    if kind == "cpu":
        return Target(kind, processor().name, _cpu(torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()))

    import triton

    gpu, hardware = GPU_PRESETS["sm_90"], NO_DEVICE
    if torch.cuda.is_available():
        found: Any = torch.cuda.get_device_properties(device_index)
        gpu, hardware = gpu_of(found, bool(torch.version.hip)), found.name
        if kind == "cuda" and arch not in (None, gpu.arch):
            raise AutoschedError(f"arch={arch!r} cannot run on this {hardware}, which is {gpu.arch}")
    if arch not in (None, gpu.arch):
        if arch not in GPU_PRESETS:
            raise AutoschedError(f"unknown arch {arch!r}; use one of {', '.join(GPU_PRESETS)}")
        gpu = GPU_PRESETS[arch]
    return Target(kind, hardware if kind == "cuda" else processor().name, gpu, device_index, triton.__version__)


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
