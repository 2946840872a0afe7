"""What a processor offers to kernels: vectors, registers and threads."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.ir.target import Target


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


def cpu_of(target: Target) -> Cpu:
    assert isinstance(target.limits, Cpu)
    return target.limits


def this_cpu(capability: str, threads: int) -> Cpu:
    """PyTorch's own choice of instructions, which ATEN_CPU_CAPABILITY can lower."""
    if capability == "AVX512":
        return Cpu(64, 32, threads, multiplies_pairs="avx512_bf16" in processor().features.split())
    if capability == "AVX2":
        return Cpu(32, 16, threads, ("-march=native", "-mno-avx512f"))
    if platform.machine() == "x86_64":
        return Cpu(16, 16, threads)
    return Cpu(16, 32, threads, ("-mcpu=native",) if platform.machine() in ("aarch64", "ppc64le") else ())
