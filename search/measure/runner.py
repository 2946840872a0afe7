"""Persistent processes that check and time kernels, so that none can harm the caller's."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.errors import MachineError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.measure import runner_process
from torch_autosched.search.measure.bench import Anchor
from torch_autosched.search.measure.checking.accuracy import STRAY_WRITE
from torch_autosched.search.measure.failures import CONTEXT_LOST
from torch_autosched.search.measure.results import UNCHECKABLE, Measurement
from torch_autosched.search.measure.timing import Timing
from torch_autosched.search.measure.workers.child import WORKING, Placement
from torch_autosched.search.measure.workers.pool import Station, call
from torch_autosched.search.measure.workers.worker import Worker, WorkerError
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task

TIMEOUT_S = 15.0
_MOST_ANCHORS = 1024

Kernels = Sequence[Lowered | None]


class PooledRunner(ABC):
    """The kernels of one `run` share a process. Several threads may each have a run under way."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._anchors: dict[Hashable, Anchor] = {}
        self._lock = threading.Lock()
        self._searches = 0  # under way, in any thread
        self._on_gpus: set[Station] = set()

    @abstractmethod
    def _stations(self, target: Target) -> Sequence[Station]:
        """Those whose hardware is the target's."""

    def _with_binaries(self, function: Callable[..., Any], kernels: Kernels) -> Callable[..., Any]:
        """The function, for a process that is to find these kernels in its cache."""
        return function

    def width(self, task: Task) -> int:
        return max(1, len(self._stations(task.target)))

    @contextmanager
    def searching(self, targets: Collection[Target]) -> Iterator[None]:
        """When the last search ends, so do the processes that used a GPU: nothing else frees a context's memory."""
        with self._lock:
            self._searches += 1
        try:
            yield
        finally:
            with self._lock:
                self._searches -= 1
                finished = set() if self._searches else self._on_gpus
                self._on_gpus = self._on_gpus - finished
            for station in finished:
                with station.in_use, suppress(MachineError):  # a cluster that is lost holds nothing
                    station.stop()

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
            if error.stage == runner_process.ANCHORING:  # that anchor is now forgotten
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
        allowance = self.timeout_s + task.work / task.count / tuner_for(task.target).timer.slowest_operations_per_s
        measure = self._with_binaries(runner_process.measure, [*kernels, anchor and anchor.kernel])
        try:
            outcomes = self._call(task, measure, kernels, anchor, allowance * len(kernels))
        except WorkerError:
            self._anchors.pop(key, None)  # it ran too, and must not get further kernels blamed
            raise
        if len(kernels) == 1 and kernels[0] and isinstance(timing := outcomes[0], Timing):
            self._keep(key, Anchor(kernels[0], timing.us))
        return outcomes

    def _call(self, task: Task, function: Callable[..., Any], *args: Any) -> Any:
        def spoils(outcome: Any) -> bool:
            """Some device errors stick to their process, and a stray write may have hit anything."""
            parts = outcome if isinstance(outcome, list) else [outcome]
            errors = [str(part) for part in parts if isinstance(part, (str, WorkerError))]
            return any(STRAY_WRITE in error or CONTEXT_LOST in error for error in errors)

        def stations() -> Sequence[Station]:
            found = self._stations(task.target)
            with self._lock:
                self._on_gpus.update(() if task.target.is_on_host else found)
            return found

        return call(stations, function, task, *args, spoils=spoils)

    def _keep(self, key: Hashable, anchor: Anchor) -> None:
        with self._lock:
            self._anchors[key] = min(self._anchors.pop(key, anchor), anchor, key=lambda rival: rival.us)
            if len(self._anchors) > _MOST_ANCHORS:
                del self._anchors[next(iter(self._anchors))]

    def least_us(self, task: Task) -> float:
        """The task's roofline on this hardware, or 0 if there is none."""
        if (worked_out := tuner_for(task.target).least_us(task)) is not None:
            return worked_out
        try:
            return self._call(task, runner_process.least_us, self.timeout_s)
        except WorkerError:
            return 0.0


class LocalRunner(PooledRunner):
    """One process for the target's GPU and for each idle one like it, or one for the processor."""

    def __init__(self, timeout_s: float = TIMEOUT_S, memory_bytes: int | None = None) -> None:
        super().__init__(timeout_s)
        self._memory_bytes = memory_bytes
        self._workers: dict[int, Worker] = {}
        self._gpus: dict[Target, list[int]] = {}  # chosen once for a search, whose own runners then make them busy

    def start(self) -> None:
        """Let a process import torch while the caller does something else. That takes nothing of a GPU yet."""
        self._worker(torch.cuda.current_device() if torch.cuda.is_initialized() else 0).start()

    @contextmanager
    def searching(self, targets: Collection[Target]) -> Iterator[None]:
        if not self._searches:
            self._gpus.clear()
        with super().searching(targets):
            for target in (target for target in targets if not target.is_on_host):
                self._worker(target.device_index).start()
            yield

    def _stations(self, target: Target) -> Sequence[Station]:
        if target.is_on_host:
            return [self._worker(0)]
        gpus = self._gpus.get(target) or self._gpus.setdefault(target, tuner_for(target).cards(target))
        return [self._worker(gpu) for gpu in gpus]

    def _worker(self, gpu: int) -> Worker:
        with self._lock:
            if gpu not in self._workers:
                self._workers[gpu] = Worker(
                    runner_process.__name__, placement=Placement(gpu), memory_bytes=self._memory_bytes
                )
            return self._workers[gpu]


@cache
def shared_runner() -> LocalRunner:
    return LocalRunner()
