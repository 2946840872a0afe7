"""Pools of compiler processes."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from torch_autosched.lowering.backends.interface import Backend, backend_of
from torch_autosched.lowering.build import compile_to_cache
from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.search.measure.results import BuildResult
from torch_autosched.search.measure.workers.child import working
from torch_autosched.search.measure.workers.pool import call
from torch_autosched.search.measure.workers.waiting import map_concurrently
from torch_autosched.search.measure.workers.worker import Worker, WorkerError

_MOST_WORKERS = 16
TIMEOUT_S = 30.0
_BUNDLES_SHARE = 0.2  # of the timeout, since a kernel on which the compiler hangs will have its whole one too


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

    def build(self, kernels: Sequence[Lowered]) -> list[BuildResult]:
        parts = defaultdict[Backend, list[Lowered]](list)
        for kernel in kernels:
            parts[backend_of(kernel.target)] += kernel.parts
        bundles = [bundle for backend, own in parts.items() for bundle in backend.bundles(own, self._width())]
        if all(len(bundle) == 1 for bundle in bundles):
            return super().build(kernels)
        share_s = sum(map_concurrently(self._try_bundle, bundles, self._width())) / len(kernels)
        return [replace(result, elapsed_s=result.elapsed_s + share_s) for result in super().build(kernels)]

    def _try_bundle(self, parts: Sequence[Lowered]) -> float:
        """Returns its seconds. If it fails, each kernel is compiled alone, which shows whose fault that was."""
        start = time.perf_counter()
        with suppress(WorkerError):
            self.on_a_worker(_compile_bundle_in_turn, parts, _BUNDLES_SHARE * self.timeout_s)
        return time.perf_counter() - start

    def _compile(self, kernel: Lowered) -> list[Resources]:
        return self.on_a_worker(compile_in_turn, kernel, self.timeout_s)

    def on_a_worker(self, function: Callable[..., Any], *args: Any) -> Any:
        return call(lambda: self._workers, function, *args)


def compile_in_turn(kernel: Lowered, timeout_s: float) -> list[Resources]:
    with working(timeout_s):
        return compile_to_cache(kernel)


def _compile_bundle_in_turn(parts: Sequence[Lowered], timeout_s: float) -> None:
    with working(timeout_s):
        backend_of(parts[0].target).compile_bundle(parts)


@cache
def shared_builder() -> LocalBuilder:
    return LocalBuilder()
