"""Pools of compiler processes."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.build import compile_to_cache
from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.search.measure.results import BuildResult
from torch_autosched.search.measure.workers.child import working
from torch_autosched.search.measure.workers.pool import call
from torch_autosched.search.measure.workers.waiting import map_concurrently
from torch_autosched.search.measure.workers.worker import Worker, WorkerError

_MOST_WORKERS = 16
TIMEOUT_S = 30.0


class PooledBuilder(ABC):
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s

    @abstractmethod
    def _width(self) -> int: ...

    @abstractmethod
    def _compile(self, kernel: Lowered) -> list[Resources]:
        """On any worker, into this machine's cache."""

    def concurrency(self) -> int:
        return self._width()

    def build(self, kernels: Sequence[Lowered]) -> list[BuildResult]:
        return map_concurrently(self._build, kernels, self._width())

    def _build(self, kernel: Lowered) -> BuildResult:
        if not backend_of(kernel.target).has_compiler:
            return BuildResult(0.0)
        start = time.perf_counter()
        try:
            resources = self._compile(kernel)
            return BuildResult(time.perf_counter() - start, None, resources)
        except WorkerError as error:
            return BuildResult(time.perf_counter() - start, f"build failed: {error}")


class LocalBuilder(PooledBuilder):
    def __init__(
        self, workers: int | None = None, timeout_s: float = TIMEOUT_S, memory_bytes: int | None = None
    ) -> None:
        super().__init__(timeout_s)
        count = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._workers = [Worker(__name__, memory_bytes=memory_bytes) for _ in range(count)]

    def _width(self) -> int:
        return len(self._workers)

    def _compile(self, kernel: Lowered) -> list[Resources]:
        return self.on_a_worker(compile_in_turn, kernel, self.timeout_s)

    def on_a_worker(self, function: Callable[..., Any], *args: Any) -> Any:
        return call(lambda: self._workers, function, *args)


def compile_in_turn(kernel: Lowered, timeout_s: float) -> list[Resources]:
    with working(timeout_s):
        return compile_to_cache(kernel)


@cache
def shared_builder() -> LocalBuilder:
    return LocalBuilder()
