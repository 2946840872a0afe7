"""The software that a kernel's time depends on."""

from __future__ import annotations

import hashlib
import os
import shutil
from importlib import import_module

from torch_autosched.lowering.backends.cpu.compile import compiler_version, require_compiler
from torch_autosched.lowering.ir.target import Target

PACKAGE = "torch-autosched"


def own_version() -> str:
    return str(import_module(__name__.partition(".")[0]).__version__)


def versions_for(target: Target) -> dict[str, str]:
    compiler = {"triton": target.triton} if target.is_triton else {"compiler": compiler_version()}
    return {PACKAGE: own_version(), "torch": str(import_module("torch").__version__), **compiler}


def toolchain(target: Target) -> str:
    """A hash that changes when the compiler is replaced or mended, after which a failed kernel may work."""
    if target.is_triton:  # its launcher is C, and another assembler may be set in the place of its own
        command: tuple[str, ...] = (os.environ.get("CC", "gcc"), os.environ.get("TRITON_PTXAS_PATH", ""))
    else:
        command = require_compiler()
    program = [(status.st_size, status.st_mtime) for status in map(os.stat, filter(None, map(shutil.which, command)))]
    return hashlib.sha256(repr((versions_for(target), command, program)).encode()).hexdigest()[:12]
