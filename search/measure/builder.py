"""A pool of compiler processes on this machine."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from queue import LifoQueue

from torch_autosched.lowering.build import compile_to_cache
from torch_autosched.lowering.lowered import Lowered
from torch_autosched.search.measure.results import BuildResult
from torch_autosched.search.measure.worker import Worker, WorkerError

_MOST_WORKERS = 16


class LocalBuilder:
    def __init__(self, workers: int | None = None, timeout_s: float = 30.0) -> None:
        self.timeout_s = timeout_s
        count = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._workers = [Worker("torch_autosched.lowering.build") for _ in range(count)]
        self._free: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._free.put(worker)

    def build(self, kernels: Sequence[Lowered]) -> list[BuildResult]:
        threads = ThreadPoolExecutor(len(self._workers))
        try:
            builds = [threads.submit(copy_context().run, self._build, kernel) for kernel in kernels]  # for the deadline
            return [build.result() for build in builds]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _build(self, kernel: Lowered) -> BuildResult:
        if kernel.target.kind == "interpreter":
            return BuildResult(0.0)
        worker, start = self._free.get(), time.perf_counter()
        try:
            resources = worker.call(compile_to_cache, kernel, timeout_s=self.timeout_s)
            return BuildResult(time.perf_counter() - start, None, resources)
        except WorkerError as error:
            return BuildResult(time.perf_counter() - start, f"build failed: {error}")
        finally:
            self._free.put(worker)


@cache
def shared_builder() -> LocalBuilder:
    return LocalBuilder()
