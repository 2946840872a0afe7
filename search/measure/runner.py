"""Persistent processes that check and time kernels, so that none can harm the caller's."""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from torch_autosched.lowering.lowered import Lowered
from torch_autosched.lowering.target import Target, make_target
from torch_autosched.search.measure import bench
from torch_autosched.search.measure.accuracy import STRAY_WRITE
from torch_autosched.search.measure.child import WORKING, Placement
from torch_autosched.search.measure.pool import Station, call
from torch_autosched.search.measure.results import UNCHECKABLE, Measurement
from torch_autosched.search.measure.timing import Timing
from torch_autosched.search.measure.worker import Worker, WorkerError
from torch_autosched.search.task import Task

TIMEOUT_S = 15.0
# A run is given up on once it is slower than this, on top of the runner's fixed allowance.
_SLOWEST_OPERATIONS_PER_S = {"cuda": 1e11, "cpu": 1e9, "interpreter": 2e6}
_MOST_ANCHORS = 1024
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_LOCAL_SIZE")

Kernels = Sequence[Lowered | None]


class PooledRunner(ABC):
    """The kernels of one `run` share a process. Several threads may each have a run under way."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._anchors: dict[Hashable, bench.Anchor] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def _stations(self, target: Target) -> Sequence[Station]:
        """Those whose hardware is the target's."""

    def _with_binaries(self, function: Callable[..., Any], kernels: Kernels) -> Callable[..., Any]:
        """The function, for a process that is to find these kernels in its cache."""
        return function

    def width(self, task: Task) -> int:
        return max(1, len(self._stations(task.target)))

    def run(self, task: Task, kernels: Kernels) -> list[Measurement]:
        start = time.perf_counter()
        outcomes = self._outcomes(task, kernels)
        elapsed = (time.perf_counter() - start) / len(kernels)
        return [
            Measurement(None, elapsed, got) if isinstance(got, str) else Measurement(got.us, elapsed, None, got.noise)
            for got in outcomes
        ]

    def _outcomes(self, task: Task, kernels: Kernels) -> list[Timing | str]:
        """One kernel's fault is held against no other: those that it may have harmed meet again."""
        try:
            outcomes = self._measured(task, kernels)
            if STRAY_WRITE not in outcomes:
                return outcomes
            others = [position for position in range(len(kernels)) if position != outcomes.index(STRAY_WRITE)]
        except WorkerError as error:
            if error.stage == bench.ANCHORING:  # that anchor is now forgotten
                return self._outcomes(task, kernels)
            if error.stage != WORKING:
                return [f"{UNCHECKABLE}: {error}"] * len(kernels)
            if len(kernels) == 1:
                return [f"run failed: {error}"]
            outcomes = [self._outcomes(task, [kernel])[0] for kernel in kernels]
            others = [position for position, got in enumerate(outcomes) if not isinstance(got, str)]
        if 0 < len(others) < len(kernels):
            for position, got in zip(others, self._outcomes(task, [kernels[n] for n in others])):
                outcomes[position] = got
        return outcomes

    def _measured(self, task: Task, kernels: Kernels) -> list[Timing | str]:
        key = task.identity, task.inputs_token
        with self._lock:
            anchor = self._anchors.get(key) if len(kernels) == 1 else None
        allowance = self.timeout_s + task.work / task.count / _SLOWEST_OPERATIONS_PER_S[task.target.kind]
        measure = self._with_binaries(bench.measure, [*kernels, anchor and anchor.kernel])
        try:
            outcomes = self._call(task, measure, kernels, anchor, allowance * len(kernels))
        except WorkerError:
            self._anchors.pop(key, None)  # it ran too, and must not get further kernels blamed
            raise
        if len(kernels) == 1 and kernels[0] and isinstance(timing := outcomes[0], Timing):
            self._keep(key, bench.Anchor(kernels[0], timing.us))
        return outcomes

    def _call(self, task: Task, function: Callable[..., Any], *args: Any) -> Any:
        def spoils(outcome: Any) -> bool:
            """A device error sticks to its process, and a stray write may have hit anything."""
            parts = outcome if isinstance(outcome, list) else [outcome]
            errors = [str(part) for part in parts if isinstance(part, (str, WorkerError))]
            return bool(errors) and (task.target.kind == "cuda" or STRAY_WRITE in errors)

        return call(partial(self._stations, task.target), function, task, *args, spoils=spoils)

    def _keep(self, key: Hashable, anchor: bench.Anchor) -> None:
        with self._lock:
            self._anchors[key] = min(self._anchors.pop(key, anchor), anchor, key=lambda rival: rival.us)
            if len(self._anchors) > _MOST_ANCHORS:
                del self._anchors[next(iter(self._anchors))]

    def least_us(self, task: Task) -> float:
        """The task's roofline on this hardware, or 0 if there is none."""
        try:
            return self._call(task, bench.least_us, self.timeout_s)
        except WorkerError:
            return 0.0


class LocalRunner(PooledRunner):
    """One process for each GPU that is like the target's, or one for the processor."""

    def __init__(self, timeout_s: float = TIMEOUT_S, memory_bytes: int | None = None) -> None:
        super().__init__(timeout_s)
        self._memory_bytes = memory_bytes
        self._workers: dict[int, Worker] = {}

    def start(self) -> None:
        """Let a process import torch while the caller does something else."""
        self._worker(torch.cuda.current_device() if torch.cuda.is_initialized() else 0).start()

    def _stations(self, target: Target) -> Sequence[Station]:
        return [self._worker(gpu) for gpu in (_gpus_like(target) if target.kind == "cuda" else [0])]

    def _worker(self, gpu: int) -> Worker:
        with self._lock:
            if gpu not in self._workers:
                self._workers[gpu] = Worker(bench.__name__, placement=Placement(gpu), memory_bytes=self._memory_bytes)
            return self._workers[gpu]


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _gpus_like(target: Target) -> list[int]:
    """The target's own comes first. Where there are ranks, the others are theirs."""
    is_alone = not has_peers() and all(os.environ.get(name, "1") == "1" for name in _RANK_COUNTS)
    others = (gpu for gpu in range(torch.cuda.device_count() * is_alone) if gpu != target.device_index)
    return [target.device_index, *(gpu for gpu in others if make_target("cuda", None, gpu).key == target.key)]


@cache
def shared_runner() -> LocalRunner:
    return LocalRunner()
