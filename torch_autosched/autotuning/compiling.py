"""Compile a config into Triton's cache, on a builder. That needs no GPU and no torch."""

from __future__ import annotations

import pickle

from torch_autosched.lowering.backends.triton.compile import resources
from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.search.measure.workers.child import working

COMPILING_S = 120.0  # people's kernels can be far larger than generated ones


def compile_config(kernel: bytes, specialisation: bytes) -> Resources:
    with working(COMPILING_S):
        try:
            return resources(pickle.loads(specialisation).compiled(pickle.loads(kernel)))
        except Exception as error:
            raise AutoschedError(first_cause(error)) from error


def first_cause(error: BaseException) -> str:
    """In one line. Triton wraps an error once for each function on the way, and quotes their source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"[:300].removesuffix(": ")
