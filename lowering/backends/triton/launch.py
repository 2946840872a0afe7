"""Launch compiled Triton kernels on the GPU. Nothing here waits for it, so a run can be captured in a CUDA graph."""

from __future__ import annotations

import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_autosched.lowering.backends.triton.compile import compile_launch
from torch_autosched.lowering.codegen.lowered import Descriptor, Launch, Lowered, Places
from torch_autosched.lowering.errors import MissingCompilerError


class _Base(NamedTuple):
    """All that a descriptor asks of a tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@lru_cache(maxsize=1 << 10)
def _bound(lowered: Lowered, launch: Launch, device_index: int | None) -> Callable[..., None]:
    """Binding loads the kernel on the current device. It stays loaded for as long as the result lives."""
    require_launcher()
    kernel = compile_launch(lowered, launch)
    try:
        return kernel[launch.grid]
    except (subprocess.CalledProcessError, OSError, RuntimeError) as error:  # Triton 3.6 builds one for each signature
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise _cannot_launch(error) from error


def require_launcher() -> None:
    """Triton launches through C code, which it compiles at its first use."""
    try:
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
        self._launches = [(lowered, launch) for lowered, _ in calls for launch in lowered.launches]
        self._arguments = [
            (
                [places[position] for position in launch.arguments],
                [(_describer(d, lowered), [places[n], *places[len(lowered.buffers) :]]) for n, d in launch.descriptors],
            )
            for lowered, places in calls
            for launch in lowered.launches
        ]
        self._by_device: dict[int, list[Callable[..., None]]] = {}

    def __call__(self, starts: Sequence[int], device: torch.device) -> None:
        if device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(starts, device)
        if device.index not in self._by_device:
            self._by_device[device.index] = [_bound(*pair, device.index) for pair in self._launches]
        stream = torch.cuda.current_stream(device.index).cuda_stream
        for run, (plain, described) in zip(self._by_device[device.index], self._arguments):
            arguments: list[Any] = [starts[position] + offset for position, offset in plain]
            for describe, places in described:
                arguments.append(describe(*[starts[position] + offset for position, offset in places]))
            run(*arguments, stream=stream)
