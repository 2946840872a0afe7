"""A built schedule: a function from tensors to new tensors, whose every stage can be read."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.build import compile_to_cache, lower
from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.runtime.idle_annotations import refuse_idle_annotations
from torch_autosched.lowering.runtime.launcher import Launcher, check_arguments, input_views
from torch_autosched.lowering.runtime.preconditions import check_values
from torch_autosched.lowering.schedule.schedule import Schedule


def build(schedule: Schedule) -> Kernel:
    """Lower and compile a schedule. Later changes to the schedule do not affect the kernel."""
    if not isinstance(schedule, Schedule):
        raise AutoschedError(f"build takes a Schedule, not {type(schedule).__name__}")
    refuse_idle_annotations(schedule)
    return Kernel(schedule)


class Kernel:
    """Takes the task's inputs in order of first use, and returns a new tensor or a tuple of them."""

    def __init__(self, schedule: Schedule) -> None:
        self.name = schedule.task.program.name
        self.target = schedule.task.target
        self.lowered = lower(schedule.mod)
        compile_to_cache(self.lowered)  # so that a kernel that does not fit fails here, and not at its first call
        self._nest = schedule.mod.copy()[0]
        self._signature = schedule.task.signature
        self._launch = Launcher.of_kernel(self.lowered, self._signature)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        check_arguments(self.name, self._signature, tensors, self.target.device)
        if limits := self._nest.program.allowed_values():
            inputs = self._nest.program.inputs
            views = dict(zip(inputs, input_views(inputs, self._signature, tensors)))
            for buffer, allowed in limits.items():
                check_values(views[buffer], *allowed)
        outputs = self._launch(*tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def source(self) -> str:
        """Triton or C."""
        return self.lowered.whole_source

    def stage(self, name: str) -> str:
        """The text at one stage: "nest", "source", and for Triton "ttir", "ttgir", "llir" or "ptx" ("amdgcn")."""
        backend = backend_of(self.target)
        compiled = backend.compiled_stages(self.target)
        stages = ("nest", "source", backend.language, *compiled)
        if name not in stages:
            raise AutoschedError(f"a {self.target.kind} kernel has no stage {name!r}; use one of {', '.join(stages)}")
        if name in compiled:
            return backend.compiled_text(self.lowered, name)
        return str(self._nest) if name == "nest" else self.source

    @cached_property
    def resources(self) -> list[Resources]:
        """Registers, spills and shared memory of each Triton kernel, compiled for the target's `arch`."""
        return backend_of(self.target).resources(self.lowered)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} for {self.target.kind}>"
