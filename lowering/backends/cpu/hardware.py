"""What a processor offers to kernels: vectors, registers and threads."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from torch_autosched.lowering.backends.cpu.words import INT8_QUADS, UINT8_INT8_QUADS
from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.ir.target import Target


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    vector_registers: int
    threads: int
    compiler_flags: tuple[str, ...] = ("-march=native",)
    multiplies_pairs: bool = False  # of bfloat16 values, in one instruction
    multiplies_quads: str | None = None  # of bytes: the name of the intrinsic that is one instruction

    @property
    def lanes(self) -> int:
        """float32 values in one vector register."""
        return self.vector_bytes // 4


def cpu_of(target: Target) -> Cpu:
    assert isinstance(target.limits, Cpu)
    return target.limits


def this_cpu(capability: str, threads: int) -> Cpu:
    """PyTorch's own choice of instructions, which ATEN_CPU_CAPABILITY can lower."""
    features = processor().features.split()
    if capability == "AVX512":
        quads = UINT8_INT8_QUADS.name if "avx512_vnni" in features else None
        return Cpu(64, 32, threads, multiplies_pairs="avx512_bf16" in features, multiplies_quads=quads)
    if capability == "AVX2":
        quads = UINT8_INT8_QUADS.name if "avx_vnni" in features else None
        return Cpu(32, 16, threads, ("-march=native", "-mno-avx512f"), multiplies_quads=quads)
    if platform.machine() == "x86_64":
        return Cpu(16, 16, threads)
    flags = ("-mcpu=native",) if platform.machine() in ("aarch64", "ppc64le") else ()
    return Cpu(16, 32, threads, flags, multiplies_quads=INT8_QUADS.name if "asimddp" in features else None)
