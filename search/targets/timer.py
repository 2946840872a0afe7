"""How one call of a kernel is timed, in a runner's process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from torch import Tensor

from torch_autosched.search.task import Task

SLOW_S = 0.5  # a call this slow is timed well enough by one run
_LONG_S = 0.001  # in a longer call it hardly matters which core has the output in its cache
_COLD_BYTES = 64 << 20  # more than a processor's caches keep of one model
_MOST_COPIES = 128

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # runs a call, and returns its seconds


class Timer:
    """For one task. As it is, it suits kernels that run on the host and are done when their call returns."""

    slowest_operations_per_s: ClassVar[float] = 1e9  # a slower run is given up on, after a fixed allowance
    reuses_outputs: ClassVar[bool] = False  # calls write to the same tensors, and so allocate nothing

    def __init__(self, task: Task) -> None:
        self.task = task

    @staticmethod
    def set_up(task: Task, card: int) -> None:
        """Give the process the settings that the task's kernels and its library call run under."""

    def copies_to_stay_cold(self, weight_bytes: int, free_bytes: int) -> int:
        """How many further copies of the weights the calls should take turns on, to find them as a model does."""
        cold_bytes = min(self.task.model_weight_bytes or _COLD_BYTES, _COLD_BYTES)
        return min(cold_bytes // weight_bytes, _MOST_COPIES)

    def stopwatch(self, call: Call) -> Stopwatch:
        return partial(seconds_of_second_run, call, _LONG_S)

    def measured_least_us(self, copies: Sequence[Sequence[Tensor]]) -> float:
        """The task's roofline, or 0 if there is none. Its kernels take turns on the sets of inputs in `copies`."""
        return 0


def wall_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def seconds_of_second_run(call: Call, long_s: float = SLOW_S) -> float:
    """The second of two runs: the first finds the output in the caches of whichever cores a rival used."""
    first = wall_seconds(call)
    return first if first > long_s else wall_seconds(call)
