"""The helper that a standalone C kernel's module holds a copy of. It imports nothing of this package."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


@functools.cache
def _compiled(file: str, flags: str) -> Callable[..., None]:
    """Builds the C file next to this one, with $CC or else gcc."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = str(Path(__file__).absolute().with_name(file)), str(Path(folder, "kernel.so"))
        compiler = shlex.split(os.environ.get("CC") or "gcc")
        subprocess.run([*compiler, *flags.split(), source, "-o", library, "-lm"], check=True)
        entry = ctypes.CDLL(library).entry

    def call(*arguments: torch.Tensor | int) -> None:
        numbers = [value if isinstance(value, int) else value.data_ptr() for value in arguments]
        fault = (ctypes.c_long * 2)()
        entry((ctypes.c_void_p * len(numbers))(*numbers), torch.get_num_threads(), fault)
        if fault[0]:
            raise IndexError(f"index out of range: found {fault[1]}, for a dimension of size {fault[0]}")

    return call
