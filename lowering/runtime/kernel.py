"""A built schedule: a function from tensors to new tensors, whose every stage can be read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.build import compile_to_cache, lower
from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.runtime.idle_annotations import refuse_idle_annotations
from torch_autosched.lowering.runtime.launcher import Launcher, check_arguments, input_views
from torch_autosched.lowering.runtime.preconditions import check_divisor
from torch_autosched.lowering.schedule.schedule import Schedule


def build(schedule: Schedule) -> Kernel:
    """Lower and compile a schedule. Later changes to the schedule do not affect the kernel."""
    if not isinstance(schedule, Schedule):
        raise AutoschedError(f"build takes a Schedule, not {type(schedule).__name__}")
    refuse_idle_annotations(schedule)
    return Kernel(schedule)


class Kernel:
    """Takes the task's inputs in order of first use, and returns a new tensor or a tuple of them.

    For a result that the task writes in place, it changes that input and returns it.
    """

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
        program = self._nest.program
        for buffer in program.divisors:
            check_divisor(self._view(buffer, tensors))
        results = dict(zip(program.results, self._launch(*tensors)))
        in_place = (write for write in program.writes if write.destination in program.inputs)
        results |= {write.source: self._view(write.destination, tensors) for write in in_place}
        outputs = [results[buffer] for buffer in program.returned]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _view(self, buffer: Buffer, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        inputs = self._nest.program.inputs
        return input_views(inputs, self._signature, tensors)[inputs.index(buffer)]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """Of its program. Each use of a task may take them from other parts of other tensors."""
        return self._nest.program.inputs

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
