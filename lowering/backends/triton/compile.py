"""Compile generated Triton ahead of time. This needs no GPU, no driver and no torch."""

from __future__ import annotations

import hashlib
import io
import linecache
import re
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton

from torch_autosched.lowering.backends.triton import internals
from torch_autosched.lowering.backends.triton.functions import preamble
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.options import compiler_options
from torch_autosched.lowering.cache import cache_path, draft_folder, fetch, require_room, store
from torch_autosched.lowering.codegen.lowered import Launch, Lowered, Resources
from torch_autosched.lowering.errors import CompileError, MissingCompilerError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import Size

# The interpreter patches triton.language for the whole process, so it must not overlap a compile.
LANGUAGE_LOCK = threading.RLock()
_TENSOR_CORES = ("tcgen05.mma", "wgmma.mma_async", "mma.sync", "v_mfma")
_MOST_THREADS = 1024
_LOG = "ptxas_log"  # the suffix of that file among a kernel's, and so its key in `asm`
_SPEED_WARNING = re.compile(r"\((C75\d\d)\) Potential Performance Loss: (.*?) in (?:the )?function")
_KILLED = re.compile(r"`ptxas` failed with error code -(9|15)\b")  # from outside

_EMPTY = Launch("nothing", "@triton.jit\ndef nothing():\n    pass\n", (), (1, 1, 1), 4, 1)

_POINTER_TYPES = {
    DType.bool: "*i1", DType.uint8: "*u8", DType.int8: "*i8", DType.int16: "*i16", DType.int32: "*i32",
    DType.int64: "*i64", DType.float16: "*fp16", DType.bfloat16: "*bf16", DType.float32: "*fp32",
    DType.float64: "*fp64", DType.float8_e4m3fn: "*fp8e4nv", DType.float8_e5m2: "*fp8e5",
}  # fmt: skip


def size_bits(size: Size) -> int:
    return 32 if size.hi < 1 << 31 else 64


@contextmanager
def python_function(launch: Launch) -> Iterator[Any]:
    """The launch's function, undecorated. Triton reads source through linecache, where it is until the block ends."""
    source = f"{preamble([launch])}\n\n{launch.source}"
    filename = f"<autosched-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    namespace: dict[str, Any] = {"__name__": "torch_autosched.generated"}
    with LANGUAGE_LOCK:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        try:
            exec(compile(source, filename, "exec"), namespace)
            yield namespace[launch.name].fn
        finally:
            linecache.cache.pop(filename, None)


class Compilation:
    """One launch on its way through Triton's compiler. In the cache it is an archive of all that the compiler wrote."""

    def __init__(self, lowered: Lowered, launch: Launch) -> None:
        self._gpu, self._launch = (gpu := gpu_of(lowered.target)), launch
        if launch.num_warps * gpu.warp_size > _MOST_THREADS:
            raise CompileError(f"{launch.name} has more than {_MOST_THREADS} threads on {gpu.arch}; use fewer warps")
        buffers = [lowered.buffers[position] for position in launch.arguments if position < len(lowered.buffers)]
        types = [_POINTER_TYPES[buffer.dtype] for buffer in buffers] + [f"i{size_bits(size)}" for size in lowered.sizes]
        types += [f"tensordesc<{_POINTER_TYPES[d.view.dtype][1:]}{[*d.block]}>" for _, d in launch.descriptors]
        multiples = [16 if buffer.aligned else 1 for buffer in buffers] + [size.multiple for size in lowered.sizes]
        hints = {(n,): [["tt.divisibility", multiple]] for n, multiple in enumerate(multiples) if multiple > 1}
        self._types, self._hints = types, hints
        self._given = (lowered.native or {}).get(f"{launch.name}.zip")
        self._target = internals.compile_target(gpu)
        self._options = compiler_options(launch, gpu)
        compiler = triton.__version__, internals.settings_that_change_code()
        text = preamble([launch]), launch.source
        self.path = cache_path("triton", (text, types, hints, self._target, self._options, compiler))

    @contextmanager
    def _source(self) -> Iterator[Any]:
        with python_function(self._launch) as plain:
            yield internals.compiler_input(plain, self._types, self._hints)

    def _compiled(self, source: Any, tries: int = 3) -> Any:
        try:
            return triton.compile(source, self._target, self._options)
        except Exception as error:
            require_room(str(error))
            if tries > 1 and _KILLED.search(str(error)):
                return self._compiled(source, tries - 1)
            self._require_working_compiler()
            raise CompileError(f"Triton could not compile {source.name} for {self._gpu.arch}: {error}") from error

    def _require_working_compiler(self) -> None:
        try:
            with python_function(_EMPTY) as plain:
                triton.compile(internals.compiler_input(plain, [], {}), self._target)
        except Exception as error:
            raise MissingCompilerError(f"Triton cannot compile even an empty kernel: {error}") from error

    def binary(self) -> bytes:
        if (content := self._given or fetch(self.path)) is None:
            with draft_folder() as folder, self._source() as source, triton.knobs.cache.scope():
                triton.knobs.cache.dir = str(folder)
                with internals.assemblers_log() as log:
                    kernel = self._compiled(source)
                with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    for name, path in internals.compiled_files(kernel).items():
                        archive.write(path, name)
                    archive.writestr(f"{source.name}.{_LOG}", log.getvalue())
            store(self.path, content := packed.getvalue())
        return content

    def kernel(self) -> Any:
        """Triton's `CompiledKernel`."""
        archive, gpu = zipfile.ZipFile(io.BytesIO(self.binary())), self._gpu
        with tempfile.TemporaryDirectory() as folder, self._source() as source:
            files = {name: archive.extract(name, folder) for name in archive.namelist()}
            kernel = internals.kernel_from_files(source, files, self.path.stem)
        if kernel.metadata.shared > gpu.shared_bytes:  # Triton itself checks only when it loads the kernel
            raise CompileError(
                f"{source.name} needs {kernel.metadata.shared} bytes of shared memory and {gpu.arch} has "
                f"{gpu.shared_bytes}; use smaller tiles or fewer stages"
            )
        if "warp_specialize=True" in self._launch.source and "ttg.warp_specialize" not in kernel.asm["ttgir"]:
            raise CompileError(f"Triton has not specialised the warps of {source.name}; unannotate warp_specialize")
        return kernel


def compile_launch(lowered: Lowered, launch: Launch) -> Any:
    return Compilation(lowered, launch).kernel()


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
    log = kernel.asm.get(_LOG, "")  # Triton keeps none of a hand-written kernel
    warnings = tuple(dict.fromkeys(f"{text} ({number})" for number, text in _SPEED_WARNING.findall(log)))
    copies_ahead = "async_" in kernel.asm["ttgir"]
    return Resources(registers, spilled, kernel.metadata.shared, tensor_cores, copies_ahead, warnings)
