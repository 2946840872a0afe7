"""Does jobs in the background: the cores build while the search proposes, and while a GPU times."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from queue import Empty, SimpleQueue
from statistics import mean

from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.measure.workers.waiting import TICK_S, abandoning_when, require_time
from torch_autosched.search.tuning.jobs import IsWanted, Job, build_together, run_built, run_in_turn

_BATCH = 16  # kernels for one call of a builder that does not say how many calls it can take
_JOBS_FOR_EACH_BUILDER = 3  # one building, one waiting for that, and one with the runner
_JOBS_FOR_EACH_RUNNER = 2
_RECENT_BUILDS = 32

_Outcome = Sequence[Measurement] | BaseException | None


class _Stage:
    """Jobs that wait for one builder or runner. Up to `width` threads each `work` on a `batch` of them at a time."""

    def __init__(self, work: Callable[[list[Job]], None], batch: int, is_more_coming: threading.Event) -> None:
        self._work, self.batch, self._is_more_coming = work, batch, is_more_coming
        self._context = copy_context()  # which holds the search's deadline
        self._lock = threading.Lock()
        self.waiting: deque[Job] = deque()
        self.threads: set[threading.Thread] = set()
        self.width = 1

    def add(self, job: Job, width: int) -> None:
        with self._lock:
            self.waiting.append(job)
            self.width = width
            if len(self.threads) < width:
                thread = threading.Thread(target=self._context.copy().run, args=[self._serve], daemon=True)
                self.threads.add(thread)
                thread.start()

    def _serve(self) -> None:
        while True:
            while 0 < len(self.waiting) < self.batch and self._is_more_coming.is_set():
                time.sleep(TICK_S / 10)  # a batch that is not full would leave cores idle for all its time
            with self._lock:
                if not (jobs := [self.waiting.popleft() for _ in range(min(self.batch, len(self.waiting)))]):
                    self.threads.remove(threading.current_thread())
                    return
            self._work(jobs)


class _HostRound:
    """Jobs for the processor, which a thread is building."""

    def __init__(self, jobs: Sequence[Job], is_over: threading.Event) -> None:
        def build() -> None:
            try:
                with abandoning_when(is_over):
                    build_together(jobs)
                self.built.set_result(jobs)
            except BaseException as error:
                self.built.set_exception(error)

        self.built = Future[Sequence[Job]]()
        self.thread = threading.Thread(target=copy_context().run, args=[build], daemon=True)
        self.thread.start()


class Pipeline:
    """Only the search's own thread calls it. On leaving it as a context, whatever is still under way is abandoned.

    If it `looks_ahead`, a round for the processor is built while the search proposes the next.
    """

    def __init__(self, is_wanted: IsWanted, on_taken: Callable[[Job], None], looks_ahead: bool = False) -> None:
        self._is_wanted, self._on_taken, self._looks_ahead = is_wanted, on_taken, looks_ahead
        self._host_round: _HostRound | None = None
        self._builders: dict[Hashable, _Stage] = {}
        self._runners: dict[Hashable, _Stage] = {}
        self._finished = SimpleQueue[tuple[Job, _Outcome]]()
        self._is_more_coming, self._is_over = threading.Event(), threading.Event()
        self._build_seconds = deque[float](maxlen=_RECENT_BUILDS)
        self._under_way = 0

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        """Its threads get a moment to stop their workers. Ctrl-C should not wait for a builder of the user's own."""
        self._is_over.set()
        self._is_more_coming.clear()
        deadline = time.monotonic() + 3 * TICK_S
        threads = [t for stage in (*self._runners.values(), *self._builders.values()) for t in list(stage.threads)]
        for thread in [*threads, self._host_round.thread] if self._host_round else threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    @property
    def is_idle(self) -> bool:
        return not (self._under_way or self._host_round)

    @property
    def has_room(self) -> bool:
        """Whether more jobs are needed to keep the builders busy. Further ones would only be chosen on older news."""
        builders = sum(stage.width * stage.batch for stage in self._builders.values())
        runners = sum(stage.width for stage in self._runners.values())
        most = _JOBS_FOR_EACH_BUILDER * builders + _JOBS_FOR_EACH_RUNNER * runners
        return not self._under_way or (self._waiting_for_builders < builders and self._under_way < most)

    @property
    def seconds_until_built(self) -> float:
        """Roughly, for a job that is submitted now."""
        builders = sum(stage.width * stage.batch for stage in self._builders.values())
        recent = list(self._build_seconds)
        return mean(recent) * (1 + self._waiting_for_builders / builders) if recent else 0.0

    @property
    def _waiting_for_builders(self) -> int:
        return sum(len(stage.waiting) for stage in self._builders.values())

    def submit(self, jobs: Sequence[Job]) -> None:
        """Jobs that are timed on the processor get the machine to themselves, once all earlier ones are done."""
        if not jobs:
            return
        if any(job.task.target.is_on_host for job in jobs):
            self.finish()
            if self._looks_ahead and all(job.kernels and job.builder.concurrency() for job in jobs):
                self._host_round = _HostRound(jobs, self._is_over)
            else:
                run_in_turn(jobs, self._is_wanted, self._on_taken)
            return
        self._finish_host_round()
        self._is_more_coming.set()
        for job in jobs:
            self._under_way += 1
            self._stage(self._runners, self._runner_key(job), self._measure, 1)
            if not job.kernels:
                self._to_runner(job)
            elif concurrency := job.builder.concurrency():
                self._stage(self._builders, job.builder, self._build, 1).add(job, concurrency)
            else:
                self._stage(self._builders, job.builder, self._build, _BATCH).add(job, 1)

    def take_finished(self, waits: bool = False) -> None:
        """If it `waits`, that is for one job to finish, or for a moment to pass."""
        if waits and self._host_round:
            self._finish_host_round()
            return
        if waits:
            self._is_more_coming.clear()
        try:
            while True:
                job, outcome = self._finished.get(waits, TICK_S)
                self._under_way, waits = self._under_way - 1, False
                if isinstance(outcome, BaseException):
                    raise outcome
                self.submit(job.take(outcome))
                self._on_taken(job)
        except Empty:
            if waits:
                require_time()

    def finish(self) -> None:
        while not self.is_idle:
            self.take_finished(waits=True)

    def _finish_host_round(self) -> None:
        if self._host_round:
            jobs, self._host_round = self._host_round.built.result(), None
            run_built(jobs, self._is_wanted, self._on_taken)

    def _stage(
        self, stages: dict[Hashable, _Stage], key: Hashable, work: Callable[[list[Job]], None], batch: int
    ) -> _Stage:
        def guarded(jobs: list[Job]) -> None:
            try:
                with abandoning_when(self._is_over):
                    wanted = [job for job in jobs if not self._is_over.is_set() and self._is_wanted(job)]
                    for job in (job for job in jobs if job not in wanted):
                        self._finished.put((job, None))
                    if wanted:
                        work(wanted)
            except BaseException as error:  # it ends the search, in the search's own thread
                self._finished.put((jobs[0], error))

        if key not in stages:
            stages[key] = _Stage(guarded, batch, self._is_more_coming)
        return stages[key]

    @staticmethod
    def _runner_key(job: Job) -> Hashable:
        return job.runner, job.task.target.key

    def _build(self, jobs: list[Job]) -> None:
        start = time.monotonic()
        build_together(jobs)
        self._build_seconds.append(time.monotonic() - start)
        for job in jobs:
            self._to_runner(job)

    def _to_runner(self, job: Job) -> None:
        self._runners[self._runner_key(job)].add(job, job.runner.width(job.task))

    def _measure(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._finished.put((job, job.measure(job.builds)))
