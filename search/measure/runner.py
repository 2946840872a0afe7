"""One persistent process that checks and times kernels, so that none can harm the caller's."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache

from torch_autosched.lowering.lowered import Lowered
from torch_autosched.search.measure import bench
from torch_autosched.search.measure.results import UNCHECKABLE, Measurement
from torch_autosched.search.measure.worker import Worker, WorkerError
from torch_autosched.search.task import Task

# A run is given up on once it is slower than this, on top of the runner's fixed allowance.
_SLOWEST_OPERATIONS_PER_S = {"cuda": 1e11, "cpu": 1e9, "interpreter": 2e6}
_PREPARE_S = 300.0


class LocalRunner:
    def __init__(self, timeout_s: float = 15.0) -> None:
        self.timeout_s = timeout_s
        self._worker = Worker(bench.__name__)

    def start(self) -> None:
        """Let the process import torch while the caller does something else."""
        self._worker.start()

    def run(self, task: Task, kernels: Sequence[Lowered | None]) -> list[Measurement]:
        start = time.perf_counter()
        allowance = self.timeout_s + task.work / task.count / _SLOWEST_OPERATIONS_PER_S[task.target.kind]
        failure = UNCHECKABLE
        try:
            self._worker.call(bench.prepare, task, timeout_s=_PREPARE_S)
            failure = "run failed"
            outcomes = self._worker.call(bench.measure, task.identity, kernels, timeout_s=allowance * len(kernels))
        except WorkerError as error:
            if task.target.kind == "cuda":  # a device error sticks to its process
                self._worker.stop()
            outcomes = [f"{failure}: {error}"] * len(kernels)
        elapsed = (time.perf_counter() - start) / len(kernels)
        return [
            Measurement(None, elapsed, got) if isinstance(got, str) else Measurement(got.us, elapsed, None, got.noise)
            for got in outcomes
        ]

    def least_us(self, task: Task) -> float:
        """The task's roofline on this machine, or 0 if there is none."""
        try:
            self._worker.call(bench.prepare, task, timeout_s=_PREPARE_S)
            return self._worker.call(bench.least_us, task.identity, timeout_s=self.timeout_s)
        except WorkerError:
            return 0.0


@cache
def shared_runner() -> LocalRunner:
    return LocalRunner()
