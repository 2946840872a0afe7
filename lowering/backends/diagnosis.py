"""What this machine has for the built-in back ends, and what keeps it from using them."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from torch_autosched.lowering.backends.cpu.backend import CpuBackend
from torch_autosched.lowering.backends.cpu.compile import compiler_version, loaded_library, require_compiler
from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.backends.triton.backend import CudaBackend
from torch_autosched.lowering.errors import AutoschedError

_PROBE = "void probe(int *n) {\n#pragma omp parallel\n*n = 1;\n}\n"


class Diagnosis(NamedTuple):
    cpu: str  # a target's key, as are the `gpus`
    gpus: list[str]
    compiler: str | None
    problems: list[str]


def diagnose() -> Diagnosis:
    import torch

    cpu, compiler, problems = CpuBackend().target(None, 0), None, []
    gpus = [CudaBackend().target(None, index).key for index in range(torch.cuda.device_count())]
    try:
        compiler = f"{shlex.join(require_compiler())} ({compiler_version()})"
        loaded_library(_PROBE, cpu_of(cpu).compiler_flags)
    except AutoschedError as error:
        problems.append(str(error))
    try:
        if gpus:
            CudaBackend().require_runnable()
    except AutoschedError as error:
        problems.append(str(error))
    return Diagnosis(cpu.key, gpus, compiler, problems)
