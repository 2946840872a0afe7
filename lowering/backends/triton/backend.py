"""The two back ends that emit Triton: one runs it on a GPU, and one in Triton's interpreter.

Importing Triton is slow, so the modules that need it are imported at their first use.
"""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.backends.interface import Backend, Binary, Standalone
from torch_autosched.lowering.backends.triton import functions
from torch_autosched.lowering.backends.triton.gpus import GPU_PRESETS, Gpu, gpu_of, gpu_with, nearest_preset
from torch_autosched.lowering.backends.triton.intrinsics import DOTS
from torch_autosched.lowering.backends.triton.standalone import TritonStandalone
from torch_autosched.lowering.codegen.lowered import Entry, Lowered, Places, Resources
from torch_autosched.lowering.codegen.stages import Stage
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.expr import ALIGNMENT
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.target import NO_DEVICE, AnnotationKey, Target
from torch_autosched.lowering.ir.tree import Block, Loop

_TARGET_KEY = re.compile(r"[a-z]+/(sm_[0-9]{2,3}|gfx[0-9a-f]+)/(?:triton ([^/]*)/)?(.*)")
_USUAL_ARCH = "sm_90"
_KEYS = {
    "num_warps": AnnotationKey((1, 2, 4, 8, 16, 32), (Block, Loop)),
    "num_stages": AnnotationKey(range(1, 9), (Block, Loop), needs_a_loop=True),
    "eviction_policy": AnnotationKey(("evict_first", "evict_last", "default"), (Block,)),
    "tma_loads": AnnotationKey((0, 1), (Block,)),
    "tma_store": AnnotationKey((0, 1), (Block,)),
    "fast_math": AnnotationKey((0, 1), (Block,)),
    "peel": AnnotationKey((0, 1, 2), (Loop,)),
    "warp_specialize": AnnotationKey((0, 1), (Loop,)),
    "flatten": AnnotationKey((0, 1), (Loop,)),
}


class TritonBackend(Backend):
    """What the two share. The interpreter respects a GPU's limits too, so that its kernels could run on that."""

    language = "triton"
    annotation_keys = _KEYS
    intrinsics = DOTS
    has_grid = True
    lays_out_tiles = True
    has_tf32 = True
    alignment = ALIGNMENT  # its vector loads rely on this
    architectures = tuple(GPU_PRESETS)

    def key(self, target: Target) -> str:
        version = f"triton {target.compiler}/" if target.compiler else ""  # the earliest databases name none
        return f"{self.name}/{gpu_of(target).arch}/{version}{target.hardware}"

    def target_of_key(self, key: str) -> Target | None:
        """It gets the limits that are usual for its architecture."""
        if not (found := _TARGET_KEY.fullmatch(key)):
            return None
        arch, version, hardware = found.groups("")
        return Target(self, hardware, replace(nearest_preset(arch), arch=arch), compiler=version)

    def _target(self, hardware: str, gpu: Gpu, arch: str | None, device_index: int) -> Target:
        """With the limits of `gpu`, unless `arch` names another."""
        import triton

        if arch not in (None, gpu.arch):
            if arch not in GPU_PRESETS:
                raise AutoschedError(f"unknown arch {arch!r}; use one of {', '.join(GPU_PRESETS)}")
            gpu = GPU_PRESETS[arch]
        return Target(self, hardware, gpu, device_index, triton.__version__)

    def emit(self, nest: Nest, stage: Stage) -> Lowered:
        return functions.lower(nest, stage)

    def compiled_stages(self, target: Target) -> tuple[str, ...]:
        return "ttir", "ttgir", "llir", "amdgcn" if gpu_of(target).is_amd else "ptx"

    def compiled_text(self, lowered: Lowered, stage: str) -> str:
        return "\n".join(kernel.asm[stage] for part in lowered.parts for kernel in _compiled(part))

    def resources(self, lowered: Lowered) -> list[Resources]:
        return [used for part in lowered.parts for used in _resources(part)]

    def standalone(self, name: str, lowered: Lowered) -> Standalone:
        return TritonStandalone(name, lowered)

    def versions(self, target: Target) -> dict[str, str]:
        return {"triton": target.compiler}

    def compiler_commands(self) -> tuple[str, ...]:
        """Its launcher is C, and another assembler may be set in the place of its own."""
        return os.environ.get("CC", "gcc"), os.environ.get("TRITON_PTXAS_PATH", "")


class CudaBackend(TritonBackend):
    name = "cuda"
    device = "cuda"
    has_compiler = True

    def target(self, arch: str | None, device_index: int) -> Target:
        """Without a GPU, it stands for the preset `arch`."""
        hardware, gpu = _this_gpu(device_index)
        if hardware != NO_DEVICE and arch not in (None, gpu.arch):
            raise AutoschedError(f"arch={arch!r} cannot run on this {hardware}, which is {gpu.arch}")
        return self._target(hardware, gpu, arch, device_index)

    def compile(self, part: Lowered) -> list[Resources]:
        return _resources(part)

    def load(self, calls: Sequence[tuple[Lowered, Places]]) -> Entry:
        from torch_autosched.lowering.backends.triton.launch import CudaRun

        return CudaRun(calls)

    def require_runnable(self) -> None:
        import torch

        from torch_autosched.lowering.backends.triton.launch import require_launcher

        if not torch.cuda.is_available():
            raise AutoschedError("target='cuda' needs a GPU; without one, use 'cpu' or 'interpreter'")
        require_launcher()

    def make_ready(self, part: Lowered) -> None:
        from torch_autosched.lowering.backends.triton.launch import load_on_its_gpu

        load_on_its_gpu(part)

    def binaries(self, part: Lowered) -> list[Binary]:
        from torch_autosched.lowering.backends.triton.compile import Compilation

        compilations = [Compilation(part, launch) for launch in part.launches]
        return [Binary(compilation.path, compilation.binary) for compilation in compilations]

    def native_code(self, part: Lowered) -> dict[str, bytes]:
        from torch_autosched.lowering.backends.triton.launch import native_code

        return native_code(part)

    def needs(self, target: Target) -> dict[str, list[str]]:
        host = sysconfig.get_config_var("SOABI")  # Triton's launcher is an extension module
        return {"GPU": [gpu_of(target).arch], "Triton": [target.compiler], "Python": [host]}


class InterpreterBackend(TritonBackend):
    name = "interpreter"
    emulator = "Triton's interpreter"

    def target(self, arch: str | None, device_index: int) -> Target:
        return self._target(processor().name, _this_gpu(device_index)[1], arch, device_index)

    def load(self, calls: Sequence[tuple[Lowered, Places]]) -> Entry:
        from torch_autosched.lowering.backends.triton.interpret import InterpreterEntry

        entries = {part: InterpreterEntry(part) for part in dict.fromkeys(part for part, _ in calls)}
        steps = [(entries[part], places) for part, places in calls]

        def run(starts: Sequence[int], device: Any) -> None:
            for entry, places in steps:
                entry([starts[position] + offset for position, offset in places], device)

        return run


def _this_gpu(device_index: int) -> tuple[str, Gpu]:
    """Its name and its limits."""
    import torch

    if not torch.cuda.is_available():
        return NO_DEVICE, GPU_PRESETS[_USUAL_ARCH]
    properties: Any = torch.cuda.get_device_properties(device_index)
    return properties.name, gpu_with(properties, bool(torch.version.hip))


def _compiled(part: Lowered) -> list[Any]:
    from torch_autosched.lowering.backends.triton.compile import compile_launch

    return [compile_launch(part, launch) for launch in part.launches]


def _resources(part: Lowered) -> list[Resources]:
    from torch_autosched.lowering.backends.triton.compile import resources

    return list(map(resources, _compiled(part)))
