"""The tuner for each kind of target."""

from __future__ import annotations

from torch_autosched.lowering.backends.interface import Backend
from torch_autosched.lowering.backends.registry import register_backend
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.targets.cpu.tuner import CpuTuner
from torch_autosched.search.targets.gpu.tuner import GpuTuner, InterpreterTuner
from torch_autosched.search.targets.interface import TargetTuner

TUNERS: dict[str, TargetTuner] = {"cuda": GpuTuner(), "interpreter": InterpreterTuner(), "cpu": CpuTuner()}


def register_target(backend: Backend, tuner: TargetTuner) -> None:
    """Make a further kind of target known. Call it in the module that defines the back end, which workers import."""
    register_backend(backend)
    TUNERS[backend.name] = tuner


def tuner_for(target: Target) -> TargetTuner:
    return TUNERS[target.kind]
