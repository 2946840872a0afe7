"""The software that a kernel's time depends on."""

from __future__ import annotations

from importlib import import_module

from torch_autosched.lowering.cpu.compile import compiler_version
from torch_autosched.lowering.target import Target


def versions_for(target: Target) -> dict[str, str]:
    ours, torch = (str(import_module(name).__version__) for name in (__name__.partition(".")[0], "torch"))
    compiler = {"triton": target.triton} if target.is_triton else {"compiler": compiler_version()}
    return {"torch-autosched": ours, "torch": torch, **compiler}
