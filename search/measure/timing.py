"""Time calls in turns, so that whatever else the machine is doing falls on all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median

import torch

_FEWEST_RUNS, _MOST_RUNS = 3, 200
_SLOW_S = 0.5  # a call this slow is timed well enough by one run

Call = Callable[[], object]


def time_calls(calls: Sequence[Call], device: str, seconds_each: float) -> list[float]:
    """Microseconds for each call: its median share of a round, of the lower quartile of the rounds' times.

    Interference only ever adds time, and changes little within one round.
    """
    clock = _gpu_seconds if device == "cuda" else _cpu_seconds
    start = time.perf_counter()
    warm_up = [clock(call) for call in calls]
    one_round = time.perf_counter() - start
    wanted = int(seconds_each * len(calls) / one_round)
    rounds = 1 if min(warm_up) > _SLOW_S else max(_FEWEST_RUNS, min(wanted, _MOST_RUNS))
    times = [[clock(call) for call in calls] for _ in range(rounds)]
    totals = [sum(row) for row in times]
    shares = [median(seconds / total for seconds, total in zip(column, totals)) for column in zip(*times)]
    return [share * sorted(totals)[rounds // 4] * 1e6 for share in shares]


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
    size = max(4 * torch.cuda.get_device_properties(device_index).L2_cache_size, 256 << 20)
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _gpu_seconds(call: Call) -> float:
    """The fill empties the L2 cache, and keeps the GPU busy while Python launches the call."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _eviction_buffer(torch.cuda.current_device()).zero_()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
