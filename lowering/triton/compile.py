"""Compile generated Triton ahead of time. This needs no GPU, no driver and no torch."""

from __future__ import annotations

import hashlib
import linecache
import re
import subprocess
import tempfile
import threading
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from torch_autosched.lowering.cache import cache_folder
from torch_autosched.lowering.errors import CompileError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.lowered import Launch, Lowered, Resources
from torch_autosched.lowering.triton.emit import HEADER

# The interpreter patches triton.language for the whole process, so it must not overlap a compile.
LANGUAGE_LOCK = threading.RLock()
_TENSOR_CORES = ("tcgen05.mma", "wgmma.mma_async", "mma.sync", "v_mfma")
_MOST_THREADS = 1024

_POINTER_TYPES = {
    DType.bool: "*i1", DType.uint8: "*u8", DType.int8: "*i8", DType.int16: "*i16", DType.int32: "*i32",
    DType.int64: "*i64", DType.float16: "*fp16", DType.bfloat16: "*bf16", DType.float32: "*fp32",
    DType.float64: "*fp64",
}  # fmt: skip


def size_bits(size: Size) -> int:
    return 32 if size.hi < 1 << 31 else 64


def python_function(launch: Launch) -> Any:
    """The launch's function, undecorated. Triton reads source through linecache, so it is put there."""
    source = f"{HEADER}\n\n{launch.source}"
    filename = f"<autosched-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "torch_autosched.generated"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[launch.name].fn


def compile_launch(lowered: Lowered, launch: Launch) -> Any:
    """Triton's `CompiledKernel`, from the cache on disk if any process has built it before."""
    gpu = lowered.target.gpu
    buffers = [lowered.buffers[position] for position in launch.arguments if position < len(lowered.buffers)]
    types = [_POINTER_TYPES[buffer.dtype] for buffer in buffers] + [f"i{size_bits(size)}" for size in lowered.sizes]
    types += [f"tensordesc<{_POINTER_TYPES[d.view.dtype][1:]}{[*d.block]}>" for _, d in launch.descriptors]
    multiples = [16 if buffer.aligned else 1 for buffer in buffers] + [size.multiple for size in lowered.sizes]
    hints = {(n,): [["tt.divisibility", multiple]] for n, multiple in enumerate(multiples) if multiple > 1}
    target = GPUTarget(*(("hip", gpu.arch) if gpu.is_amd else ("cuda", gpu.capability)), gpu.warp_size)
    if launch.num_warps * gpu.warp_size > _MOST_THREADS:
        raise CompileError(f"{launch.name} has more than {_MOST_THREADS} threads on {gpu.arch}; use fewer warps")
    # Contracting a * b + c would round a recomputed value differently from its first computation.
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages, "enable_fp_fusion": False}
    with LANGUAGE_LOCK, triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache_folder() / "triton")
        function = JITFunction(python_function(launch))
        signature = dict(zip(function.arg_names, types, strict=True))
        try:
            kernel = triton.compile(ASTSource(function, signature, {}, hints), target, options)
        except Exception as error:
            raise CompileError(f"Triton could not compile {launch.name} for {gpu.arch}: {error}") from error
    if kernel.metadata.shared > gpu.shared_bytes:  # Triton itself checks only when it loads the kernel
        raise CompileError(
            f"{launch.name} needs {kernel.metadata.shared} bytes of shared memory and {gpu.arch} has "
            f"{gpu.shared_bytes}; use smaller tiles or fewer stages"
        )
    return kernel


def resources(kernel: Any) -> Resources:
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count): +(\d+)", code))
        registers, spilled = int(counts["vgpr_count"]), 4 * int(counts["vgpr_spill_count"])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code, counts = kernel.asm["ptx"], dict(re.findall(r"(REG|STACK):(\d+)", usage))
        registers, spilled = int(counts["REG"]), int(counts["STACK"])
    tensor_cores = next((name for name in _TENSOR_CORES if name in code), None)
    return Resources(registers, spilled, kernel.metadata.shared, tensor_cores, "async_" in kernel.asm["ttgir"])
