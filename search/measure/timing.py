"""Time calls in turns, so that whatever else the machine is doing falls on all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

_SECONDS_EACH = {True: 0.025, False: 0.1}  # alone, to rank it; against rivals, to choose among them
_FEWEST_RUNS, _MOST_RUNS = 3, 200
_SLOW_S = 0.5  # a call this slow is timed well enough by one run

Call = Callable[[], object]


def time_calls(calls: Sequence[Call], device: str) -> list[float]:
    """Microseconds for each call: the lower quartile, since interference only ever adds time."""
    clock = _gpu_seconds if device == "cuda" else wall_seconds
    start = time.perf_counter()
    warm_up = [clock(call) for call in calls]
    one_round = time.perf_counter() - start
    wanted = int(_SECONDS_EACH[len(calls) == 1] * len(calls) / one_round)
    rounds = 1 if min(warm_up) > _SLOW_S else max(_FEWEST_RUNS, min(wanted, _MOST_RUNS))
    times = [[clock(call) for call in calls] for _ in range(rounds)]
    return [sorted(column)[rounds // 4] * 1e6 for column in zip(*times)]


def wall_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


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
