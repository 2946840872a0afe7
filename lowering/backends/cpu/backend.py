"""The back end that compiles C for this processor."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch_autosched.lowering.backends.cpu import compile as compiler
from torch_autosched.lowering.backends.cpu import emit, memory
from torch_autosched.lowering.backends.cpu.bundles import bundles, compile_bundle
from torch_autosched.lowering.backends.cpu.hardware import Cpu, cpu_of, this_cpu
from torch_autosched.lowering.backends.cpu.standalone import CStandalone
from torch_autosched.lowering.backends.cpu.words import DOTS
from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.backends.interface import Backend, Binary, Standalone, Toolchain
from torch_autosched.lowering.codegen.lowered import Entry, Lowered, Places, Resources
from torch_autosched.lowering.codegen.stages import Stage
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.target import AnnotationKey, Target
from torch_autosched.lowering.ir.tree import Loop

if TYPE_CHECKING:
    from torch import Tensor

_TARGET_KEY = re.compile(r"cpu/(128|256|512)-bit/([1-9][0-9]{0,4}) threads/(.*)")
# Of a processor's features, those that a compiler may use unasked. The others differ even between hosts of one model.
_INSTRUCTIONS = re.compile("avx|s?sse|fma|f16c|bmi|abm|popcnt|movbe|gfni|asimd|sve|fphp|bf16|i8mm|atomics")
_KEYS = {
    "thread_schedule": AnnotationKey(("static", "dynamic"), (Loop,)),
    "unroll_factor": AnnotationKey(range(1, 17), (Loop,)),
    "prefetch": AnnotationKey((0, 1), (Loop,)),
}


class CpuBackend(Backend):
    name = "cpu"
    language = "c"
    annotation_keys = _KEYS
    intrinsics = DOTS
    has_compiler = True

    def key(self, target: Target) -> str:
        cpu = cpu_of(target)
        return f"cpu/{cpu.vector_bytes * 8}-bit/{cpu.threads} threads/{target.hardware}"

    def target(self, arch: str | None, device_index: int) -> Target:
        import torch

        return Target(
            self, processor().name, this_cpu(torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
        )

    def target_of_key(self, key: str) -> Target | None:
        """Unless its vectors are as wide as this machine's, it gets the registers that are usual for their width."""
        if not (found := _TARGET_KEY.fullmatch(key)):
            return None
        bits, threads, here = int(found[1]), int(found[2]), cpu_of(self.target(None, 0))
        cpu = here if 8 * here.vector_bytes == bits else Cpu(bits // 8, 32 if bits == 512 else 16, threads)
        return Target(self, found[3], replace(cpu, threads=threads))

    def host_threads(self, target: Target) -> int:
        return cpu_of(target).threads

    def conditions(self, key: str) -> list[str]:
        return [f"{found[2]} threads"] if (found := _TARGET_KEY.fullmatch(key)) else []

    def emit(self, nest: Nest, stage: Stage) -> Lowered:
        lowered, cpu = emit.lower(nest, stage), cpu_of(nest.target)
        if not stage.runs_once:
            return lowered
        # Optimising it would take longer than it will ever run.
        hasty = replace(cpu, compiler_flags=(*cpu.compiler_flags, "-Og"))
        return replace(lowered, target=replace(nest.target, limits=hasty))

    def compile(self, part: Lowered) -> list[Resources]:
        compiler.binary(part.source, cpu_of(part.target).compiler_flags)
        return []

    def bundles(self, parts: Sequence[Lowered], builders: int) -> list[list[Lowered]]:
        return bundles(parts, builders)

    def compile_bundle(self, parts: Sequence[Lowered]) -> None:
        compile_bundle(parts)

    def load(self, calls: Sequence[tuple[Lowered, Places]]) -> Entry:
        from torch_autosched.lowering.backends.cpu.launch import CpuRun

        return CpuRun(calls)

    def require_runnable(self) -> None:
        compiler.require_compiler()

    def scratch(self, size: int, device: Any) -> Tensor:
        return memory.scratch(size)

    def prepare_results(self, results: Sequence[Tensor]) -> None:
        for tensor in results:
            memory.prefer_huge_pages(tensor)

    def standalone(self, name: str, lowered: Lowered) -> Standalone:
        return CStandalone(name, lowered)

    def versions(self, target: Target) -> dict[str, str]:
        return {"compiler": compiler.compiler_version()}

    def compiler_commands(self) -> tuple[str, ...]:
        return compiler.require_compiler()

    def toolchain(self, target: Target) -> Toolchain:
        software, flags = {"architecture": platform.machine(), "compiler": "none"}, tuple[str, ...]()
        with suppress(AutoschedError):
            software["compiler"] = compiler.compiler_version()
            flags = compiler.spelt_out(cpu_of(target).compiler_flags)
        return Toolchain(software, tuple(flag for flag in flags if "--param" not in flag))  # those are cache sizes

    def binaries(self, part: Lowered) -> list[Binary]:
        arguments = part.source, cpu_of(part.target).compiler_flags
        return [Binary(compiler.library_path(*arguments), partial(compiler.binary, *arguments))]

    def for_any_builder(self, target: Target) -> Target:
        cpu = cpu_of(target)
        return replace(target, limits=replace(cpu, compiler_flags=compiler.spelt_out(cpu.compiler_flags)))

    def native_code(self, part: Lowered) -> dict[str, bytes]:
        from torch_autosched.lowering.backends.cpu.launch import native_code

        return native_code(part)

    def needs(self, target: Target) -> dict[str, list[str]]:
        return {
            "architecture": [platform.machine()],
            "vectors": [f"{8 * cpu_of(target).vector_bytes}-bit"],
            "instructions": [name for name in processor().features.split() if _INSTRUCTIONS.match(name)],
        }
