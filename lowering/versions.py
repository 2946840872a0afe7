"""The software that a kernel's time depends on."""

from __future__ import annotations

import hashlib
import os
import shutil
from importlib import import_module

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.ir.target import Target

PACKAGE = "torch-autosched"


def own_version() -> str:
    return str(import_module(__name__.partition(".")[0]).__version__)


def versions_for(target: Target) -> dict[str, str]:
    own = backend_of(target).versions(target)
    return {PACKAGE: own_version(), "torch": str(import_module("torch").__version__), **own}


def toolchain(target: Target) -> str:
    """A hash that changes when the compiler is replaced or mended, after which a failed kernel may work."""
    command = backend_of(target).compiler_commands()
    program = [(status.st_size, status.st_mtime) for status in map(os.stat, filter(None, map(shutil.which, command)))]
    return hashlib.sha256(repr((versions_for(target), command, program)).encode()).hexdigest()[:12]
