"""What builders and runners do, and what they report. Neither keeps state that belongs to one task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch_autosched.lowering.codegen.lowered import Lowered, Resources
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
    """With `concurrency()`, so many threads may call `build` at once, each for one kernel."""

    def build(self, kernels: Sequence[Lowered]) -> list[BuildResult]:
        """Compile each kernel into the cache."""


class Runner(Protocol):
    """A runner may also have `least_us(task)`, a time that no kernel can beat. A search stops near it.

    With `width(task)`, so many threads call `run` at once. `searching(targets)` gives a context manager that lasts
    for a search.
    """

    def run(self, task: Task, kernels: Sequence[Lowered | None]) -> list[Measurement]:
        """Check each kernel's results, then time them in turns. None stands for the task's library call."""


class Workers(NamedTuple):
    builder: Builder
    runner: Runner
