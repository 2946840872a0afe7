"""Time calls in turns, so that whatever else the machine is doing falls on all of them alike."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import ceil
from statistics import median
from typing import NamedTuple

import torch

from torch_autosched.lowering.backends.triton.capture import captured

RANKING_S, CHOOSING_S = 0.02, 0.1  # for each kernel: as a candidate, and as a finalist
_FEWEST_RUNS, _MOST_RUNS = 3, 200
_SLOW_S = 0.5  # a call this slow is timed well enough by one run
_GRAPH_US = 200  # below this, launching or an event's resolution would show in a time
_MOST_REPEATS = 32
_EVICTING_BYTES = 256 << 20  # writing so much keeps a GPU busy for as long as Python takes to launch a graph
_ERROR_PER_DEVIATION = 1.4826 * 1.2533  # for normal noise: to a standard deviation, then from mean to median

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # runs a call, and returns its seconds


class Timing(NamedTuple):
    us: float
    noise: float  # the relative standard error, against the other calls of the same rounds


def repeats_for(least_us: float) -> int:
    """How many calls in a row a GPU's stopwatch should time. It goes by the roofline, not by any one kernel's time."""
    return min(_MOST_REPEATS, ceil(_GRAPH_US / max(least_us, 1)))


def stopwatch(call: Call, device: str, repeats: int) -> Stopwatch:
    """On a GPU it empties the L2 cache, and times one CUDA graph of so many calls.

    So Python takes no part, and a call finds in the cache what the one before it has used, as in a model.
    """
    if device != "cuda":
        return partial(_cpu_seconds, call)

    def repeatedly() -> None:
        for _ in range(repeats):
            call()

    replay, _ = captured(repeatedly)
    _eviction_buffer(torch.cuda.current_device())  # if there is no room for it, that should show now
    # The graph holds only addresses, so the stopwatch keeps the call, and with it the kernel and its inputs.
    return lambda alive=call: _gpu_seconds(replay) / repeats  # type: ignore[misc]


def time_calls(calls: Sequence[Stopwatch], seconds_each: float) -> list[Timing]:
    """Each call's time: its median share of a round, of the lower quartile of the rounds' times.

    Interference only ever adds time, and changes little within one round.
    """
    start = time.perf_counter()
    warm_up = [call() for call in calls]
    one_round = time.perf_counter() - start
    wanted = int(seconds_each * len(calls) / one_round)
    rounds = 1 if min(warm_up) > _SLOW_S else max(_FEWEST_RUNS, min(wanted, _MOST_RUNS))
    times, rng = [[0.0] * len(calls) for _ in range(rounds)], random.Random(0)
    for row in times:
        for n in rng.sample(range(len(calls)), len(calls)):  # a call's time depends on which one came before it
            row[n] = calls[n]()
    totals = [sum(row) for row in times]
    shares = [[seconds / total for seconds, total in zip(column, totals)] for column in zip(*times)]
    return [Timing(median(column) * sorted(totals)[rounds // 4] * 1e6, _error_of_median(column)) for column in shares]


def _error_of_median(values: Sequence[float]) -> float:
    """Relative, and from the median deviation, which ignores the rounds that an interrupt spoilt."""
    middle = median(values)
    return _ERROR_PER_DEVIATION * median(abs(value / middle - 1) for value in values) / len(values) ** 0.5


def expected_seconds(time_us: float, seconds_each: float) -> float:
    """Roughly what checking one kernel and timing it with `time_calls` will take."""
    run_s = 2 * time_us / 1e6
    return 0.01 + 2 * run_s + max(_FEWEST_RUNS * run_s, min(seconds_each, _MOST_RUNS * run_s))


def wall_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _cpu_seconds(call: Call) -> float:
    """The second of two runs: the first finds the output in the caches of whichever cores a rival used."""
    first = wall_seconds(call)
    return first if first > _SLOW_S else wall_seconds(call)


@cache
def _eviction_buffer(device_index: int) -> torch.Tensor:
    size = 2 * torch.cuda.get_device_properties(device_index).L2_cache_size
    return torch.empty(max(size, _EVICTING_BYTES // 4), dtype=torch.uint8, device="cuda")


def _gpu_seconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    buffer = _eviction_buffer(torch.cuda.current_device())
    for _ in range(ceil(_EVICTING_BYTES / len(buffer))):
        buffer.zero_()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
