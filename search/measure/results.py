"""What builders and runners do, and what they report. Neither keeps state that belongs to one task."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.optional import Completed
from torch_autosched.search.task import Task

UNCHECKABLE = "no kernel can be checked"  # starts an error that is no fault of the candidate
NO_ROOM = f"{UNCHECKABLE} while the GPU is out of memory"  # which may pass, or spare a smaller kernel


@dataclass(frozen=True)
class BuildResult:
    elapsed_s: float
    error: str | None = None
    resources: Sequence[Resources] = ()  # of each kernel, for a GPU


@dataclass(frozen=True)
class Measurement:
    """`time_us` is the kernel's own time, or None with an `error`. `elapsed_s` is all that the trial took.

    `noise` is the time's relative standard error, against the kernels that it was timed with.
    """

    time_us: float | None
    elapsed_s: float
    error: str | None = None
    noise: float = field(default=0.0, compare=False)


class Builder(Protocol):
    """It may also have the other methods of `WholeBuilder`."""

    def build(self, kernels: Sequence[Lowered]) -> list[BuildResult]:
        """Compile each kernel into the cache."""


class Runner(Protocol):
    """It may also have the other methods of `WholeRunner`."""

    def run(self, task: Task, kernels: Sequence[Lowered | None]) -> list[Measurement]:
        """Check each kernel's results, then time them in turns. None stands for the task's library call."""


class WholeBuilder(Completed[Builder]):
    def build(self, kernels: Sequence[Lowered]) -> list[BuildResult]:
        return self.part.build(kernels)

    def concurrency(self) -> int | None:
        """So many threads may call `build` at once, each for one kernel. With None, one thread passes batches."""
        return None


class WholeRunner(Completed[Runner]):
    def run(self, task: Task, kernels: Sequence[Lowered | None]) -> list[Measurement]:
        return self.part.run(task, kernels)

    def least_us(self, task: Task) -> float:
        """A time that no kernel can beat, or 0. A search stops near it."""
        return 0.0

    def width(self, task: Task) -> int:
        """So many threads may call `run` at once."""
        return 1

    def searching(self, targets: Collection[Target]) -> AbstractContextManager[object]:
        """It lasts for one search."""
        return nullcontext()

    def on_its_hardware(self, task: Task) -> Task:
        """The task for the very hardware that this runner would measure it on."""
        return task


class Workers(NamedTuple):
    builder: Builder
    runner: Runner
