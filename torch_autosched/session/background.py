"""Build kernels in a thread of their own, while the calls that want them run in PyTorch."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch_autosched.faults import Faults, brief
from torch_autosched.log import LOGGER

# Each of PyTorch's operators gives up the interpreter's lock. With Python's usual 5 ms to get it back from a busy
# thread, a call of a few hundred operators would wait for seconds.
_SWITCH_INTERVAL_S = 20e-6
_BUILDER = ThreadPoolExecutor(1, "torch-autosched")


class Background:
    """Its jobs run one at a time, each holding the `lock`."""

    def __init__(self, lock: AbstractContextManager[Any], faults: Faults) -> None:
        self._lock, self._faults = lock, faults
        self._jobs: dict[Hashable, Future[None]] = {}
        self._starting = threading.Lock()

    def start(self, name: Hashable, job: Callable[[], None]) -> None:
        """Unless one of that name has been started before. So one that failed is not tried again."""
        with self._starting:
            if name not in self._jobs:
                LOGGER.info("a call is past the prepared ranges, so PyTorch runs it while its kernels are built")
                self._jobs[name] = _BUILDER.submit(self._run, job)

    def wait(self) -> None:
        wait(list(self._jobs.values()))

    def _run(self, job: Callable[[], None]) -> None:
        try:
            with self._lock, _switching_often():
                job()
        except Exception as error:
            if threading.main_thread().is_alive():  # at exit, the threads that compile can no longer be started
                self._faults.add(f"building kernels for new sizes raised {brief(error)}", "those stay with PyTorch")


@contextmanager
def _switching_often() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_INTERVAL_S))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
