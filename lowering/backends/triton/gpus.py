"""What a GPU can hold and how fast it is: read from the device where there is one, else from a preset."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch_autosched.lowering.ir.target import Target


@dataclass(frozen=True)
class Gpu:
    """Counts without a unit in their name are for one multiprocessor."""

    arch: str
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    clock_hz: float
    memory_bytes_per_s: float
    l2_bytes: int
    tensor_flops: int  # in a cycle, on dense half types with float32 sums
    lanes: int = 128  # float32 operations in a cycle
    threads: int = 2048
    registers: int = 65_536
    warp_size: int = 32

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's number, such as 90; for AMD, 0."""
        return 0 if self.is_amd else int(self.arch.removeprefix("sm_"))

    @property
    def peak_flops(self) -> float:
        return self.tensor_flops * self.multiprocessors * self.clock_hz

    def least_us(self, flops: int, bytes_moved: int) -> float:
        """The roofline."""
        return max(flops / self.peak_flops, bytes_moved / self.memory_bytes_per_s) * 1e6

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_warp_groups(self) -> bool:
        """Whether tensor cores read shared memory themselves, for four warps and at least 64 rows at a time."""
        return 90 <= self.capability < 120


# From the vendors' data sheets for the A100 SXM, RTX 3090, RTX 4090, H100 SXM, B200 and MI300X.
GPU_PRESETS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_80", 108, 166_912, 1.41e9, 2.04e12, 40 << 20, 2048, lanes=64),
        Gpu("sm_86", 82, 101_376, 1.70e9, 0.94e12, 6 << 20, 512, threads=1536),
        Gpu("sm_89", 128, 101_376, 2.52e9, 1.01e12, 72 << 20, 512, threads=1536),
        Gpu("sm_90", 132, 232_448, 1.83e9, 3.35e12, 50 << 20, 4096),
        Gpu("sm_100", 148, 232_448, 1.86e9, 8.0e12, 126 << 20, 8192),
        Gpu("gfx942", 304, 65_536, 2.10e9, 5.3e12, 32 << 20, 2048, lanes=64, registers=131_072, warp_size=64),
    )
}


def nearest_preset(arch: str) -> Gpu:
    like = "gfx942" if arch.startswith("gfx") else {"sm_8": "sm_86", "sm_10": "sm_100"}.get(arch[:-1], "sm_89")
    return GPU_PRESETS.get(arch, GPU_PRESETS[like])


def gpu_of(target: Target) -> Gpu:
    assert isinstance(target.limits, Gpu)
    return target.limits


def gpu_with(properties: Any, is_amd: bool) -> Gpu:
    """From `torch.cuda.get_device_properties`. The arithmetic of a multiprocessor is that of the nearest preset."""
    if is_amd:
        arch, shared = properties.gcnArchName.partition(":")[0], properties.shared_memory_per_block
    else:
        arch, shared = f"sm_{properties.major}{properties.minor}", properties.shared_memory_per_block_optin
    return replace(
        nearest_preset(arch),
        arch=arch,
        multiprocessors=properties.multi_processor_count,
        shared_bytes=shared,
        clock_hz=properties.clock_rate * 1e3,
        memory_bytes_per_s=2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8,
        l2_bytes=properties.L2_cache_size,
        threads=properties.max_threads_per_multi_processor,
        warp_size=properties.warp_size,
    )
