"""The back ends by name, and the targets that they give."""

from __future__ import annotations

import warnings

from torch_autosched.lowering.backends.cpu.backend import CpuBackend
from torch_autosched.lowering.backends.interface import Backend
from torch_autosched.lowering.backends.triton.backend import CudaBackend, InterpreterBackend
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import AutoschedError, CompileError
from torch_autosched.lowering.ir.target import Target, kind_of

BACKENDS: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    if BACKENDS.setdefault(backend.name, backend) != backend:
        raise AutoschedError(f"there already is a back end named {backend.name!r}")


for _built_in in (CudaBackend(), InterpreterBackend(), CpuBackend()):
    register_backend(_built_in)


def make_target(kind: str, arch: str | None = None, device_index: int = 0) -> Target:
    """The target of that kind on this machine."""
    if kind not in BACKENDS:
        raise AutoschedError(f"unknown target {kind!r}; use one of {', '.join(BACKENDS)}")
    return BACKENDS[kind].target(arch, device_index)


def is_target_key(text: str) -> bool:
    return _parsed(text) is not None


def target_of_key(key: str) -> Target:
    """The limits of hardware that is not this machine's are those usual for its sort."""
    if (target := _parsed(key)) is None:
        raise AutoschedError(f"{key!r} is not a target's key")
    return target


def _parsed(key: str) -> Target | None:
    backend = BACKENDS.get(kind_of(key))
    return backend.target_of_key(key) if backend else None


def native_kind(device_type: str) -> str | None:
    """The kind of target whose kernels run at full speed on such a torch device."""
    return next((b.name for b in BACKENDS.values() if b.device == device_type and not b.emulator), None)


def best_kind(device_type: str, must_compile: bool) -> str:
    """What the option target="auto" means for tensors on such a device.

    A model need not compile, as it has the cache and PyTorch. A lone task has nothing else to run.
    """
    if device_type == CudaBackend.device:
        return CudaBackend.name
    try:
        if must_compile:
            CpuBackend().require_runnable()
    except CompileError as error:
        warnings.warn(f"{error}. Using Triton's interpreter, which is very slow.", stacklevel=1)
        return InterpreterBackend.name
    return CpuBackend.name


def architectures() -> list[str]:
    """What the option `arch` can name without the hardware."""
    return list(dict.fromkeys(arch for backend in BACKENDS.values() for arch in backend.architectures))


def is_this_machines_arch(arch: object) -> bool:
    return arch == gpu_of(CudaBackend().target(None, 0)).arch
