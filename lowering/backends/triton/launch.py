"""Launch compiled Triton kernels on the GPU. Nothing here waits for it, so a run can be captured in a CUDA graph."""

from __future__ import annotations

import subprocess
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_autosched.lowering.backends.triton import internals
from torch_autosched.lowering.backends.triton.compile import Compilation, compile_launch
from torch_autosched.lowering.codegen.lowered import Descriptor, Launch, Lowered, Places
from torch_autosched.lowering.errors import MissingCompilerError

# Two threads would each load Triton's C module, and one's descriptors would not suit the other's launchers.
_DRIVER_LOCK = threading.RLock()


class _Base(NamedTuple):
    """All that a descriptor asks of a tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@lru_cache(maxsize=1 << 10)
def _bound(lowered: Lowered, launch: Launch, device_index: int | None) -> internals.Launcher:
    """Binding loads the kernel on the current device. It stays loaded for as long as the result lives."""
    with _launchers_from(lowered.native):
        require_launcher()
    kernel = compile_launch(lowered, launch)
    try:
        with _launchers_from(lowered.native):
            return internals.launcher(kernel)
    except (subprocess.CalledProcessError, OSError, RuntimeError) as error:  # Triton 3.6 builds one for each signature
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise _cannot_launch(error) from error


@contextmanager
def _launchers_from(native: Mapping[str, bytes] | None) -> Iterator[None]:
    with _DRIVER_LOCK, internals.with_c_modules(native) if native else nullcontext():
        yield


def native_code(part: Lowered) -> dict[str, bytes]:
    require_launcher()
    files = {}
    for launch in part.launches:
        compilation = Compilation(part, launch)
        files[f"{launch.name}.zip"] = compilation.binary()
        with _DRIVER_LOCK:
            files |= internals.c_modules_of(compilation.kernel())
    return files


def require_launcher() -> None:
    """Triton launches through C code, which it compiles at its first use."""
    try:
        with _DRIVER_LOCK:
            _ = triton.runtime.driver.active
    except Exception as error:
        raise _cannot_launch(error) from error


def _cannot_launch(error: Exception) -> MissingCompilerError:
    header = Path(sysconfig.get_path("include"), "Python.h")
    cause = "the C compiler failed" if isinstance(error, subprocess.CalledProcessError) else str(error)
    return MissingCompilerError(
        f"Triton cannot build its launcher, as {cause if header.exists() else f'{header} is missing'}; "
        "it needs a C compiler, and Python's headers from a package such as python3-dev"
    )


def load_on_its_gpu(part: Lowered) -> None:
    if torch.cuda.is_available():  # the tensors may be fake
        with torch.cuda.device(index := part.target.device_index):
            for launch in part.launches:
                _bound(part, launch, index)


def _describer(descriptor: Descriptor, lowered: Lowered) -> Callable[..., TensorDescriptor]:
    @lru_cache(maxsize=4)  # the allocator mostly hands out the same addresses again
    def described(address: int, *sizes: int) -> TensorDescriptor:
        view = descriptor.view.at(dict(zip(lowered.sizes, sizes)))
        base = _Base(address, getattr(torch, view.dtype.name))
        return TensorDescriptor(base, [*view.shape], [*view.strides], [*descriptor.block])

    return described


class CudaRun:
    """Runs on the current stream of the device that holds the tensors."""

    def __init__(self, calls: Sequence[tuple[Lowered, Places]]) -> None:
        self._calls = calls
        self._by_device: dict[int, Callable[[Sequence[int], int], None]] = {}

    def __call__(self, starts: Sequence[int], device: torch.device) -> None:
        index = device.index
        if index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(starts, device)
        if index not in self._by_device:
            self._by_device[index] = _straight_line(self._calls, index)
        self._by_device[index](starts, torch.cuda.current_stream(index).cuda_stream)


def _straight_line(calls: Sequence[tuple[Lowered, Places]], device_index: int) -> Callable[[Sequence[int], int], None]:
    """A function of the addresses and a stream, with one line for each launch. A loop would cost more than they do."""
    namespace: dict[str, Any] = {}
    lines = ["def run(starts, stream):"]

    def named(value: object) -> str:
        namespace[name := f"value_{len(namespace)}"] = value
        return name

    for lowered, places in calls:
        numbers = [f"starts[{position}] + {offset}" if offset else f"starts[{position}]" for position, offset in places]
        for launch in lowered.launches:
            launcher = _bound(lowered, launch, device_index)
            named(launcher)  # which keeps the kernel loaded
            arguments = [*map(str, launch.grid), "stream", *map(named, launcher.leading_arguments)]
            arguments += [numbers[position] for position in launch.arguments]
            for position, descriptor in launch.descriptors:
                described = ", ".join([numbers[position], *numbers[len(lowered.buffers) :]])
                arguments.append(f"{named(_describer(descriptor, lowered))}({described})")
            lines.append(f"    {named(launcher.function)}({', '.join(arguments)})")
    exec("\n".join(lines), namespace)
    return namespace.pop("run")
