"""The unit of a search's work, and the plain way to do it: build everything, and only then measure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.search.measure.results import BuildResult, Measurement, WholeBuilder, WholeRunner
from torch_autosched.search.measure.workers.waiting import concurrently
from torch_autosched.search.task import Task


@dataclass(eq=False)
class Job:
    """Kernels to build, and one use of the runner after that: a candidate's trial, or a comparison of finalists.

    `measure` may run in any thread. `take` runs in the search's own, once for each job, and returns the jobs that
    follow from it. It gets None for a job that was dropped.
    """

    task: Task
    builder: WholeBuilder
    runner: WholeRunner
    kernels: Sequence[Lowered]
    measure: Callable[[Sequence[BuildResult]], Sequence[Measurement]]
    take: Callable[[Sequence[Measurement] | None], Sequence[Job]]
    is_needed: Callable[[], bool]  # by its task, which may have been given up since
    is_trial: bool
    builds: Sequence[BuildResult] = field(default=(), init=False)


IsWanted = Callable[[Job], bool]  # asked just before a job's turn, in any thread


def build_together(jobs: Sequence[Job]) -> None:
    """In one call of each builder."""
    by_builder = defaultdict(list)
    for job in (job for job in jobs if job.kernels):
        by_builder[job.builder].append(job)
    for together in by_builder.values():
        results = iter(together[0].builder.build([kernel for job in together for kernel in job.kernels]))
        for job in together:
            job.builds = [next(results) for _ in job.kernels]


def run_in_turn(jobs: Sequence[Job], is_wanted: IsWanted, on_taken: Callable[[Job], None]) -> None:
    """For kernels that run on the processor, where a compiler at work would spoil their times."""
    build_together(jobs)
    run_built(jobs, is_wanted, on_taken)


def run_built(jobs: Sequence[Job], is_wanted: IsWanted, on_taken: Callable[[Job], None]) -> None:

    def measure(job: Job) -> Sequence[Measurement] | None:
        return job.measure(job.builds) if is_wanted(job) else None

    def take(job: Job, results: Sequence[Measurement] | None) -> None:
        run_in_turn(job.take(results), is_wanted, on_taken)
        on_taken(job)

    concurrently(measure, jobs, min((job.runner.width(job.task) for job in jobs), default=1), take)
