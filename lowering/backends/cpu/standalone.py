"""A kernel as a C file, beside a Python module that compiles and calls it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_autosched.lowering.backends.cpu.compile import FLAGS
from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.backends.interface import Standalone
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.codegen.writer import PythonWriter

_IMPORTS = """import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
"""


class CStandalone(Standalone):
    def heading(self) -> str:
        flags = " ".join((*FLAGS, *cpu_of(self.lowered.target).compiler_flags))
        return f"{_IMPORTS}\nFLAGS = {flags!r}\n"

    def helpers(self) -> list[Callable[..., Any]]:
        from torch_autosched.lowering.backends.cpu.standalone_support import _compiled

        return [_compiled]

    def other_files(self) -> dict[str, str]:
        return {self._c_file(part): part.source for part in self.lowered.parts}

    def device(self, first_input: str) -> str:
        return 'torch.device("cpu")'

    def launch(self, part: Lowered, out: PythonWriter) -> None:
        out.line(f"_compiled({self._c_file(part)!r}, FLAGS)({out.listed([*part.buffers, *part.sizes])})")

    def _c_file(self, part: Lowered) -> str:
        return f"{self.name}.c" if part is self.lowered else f"{self.name}.preparation.c"
