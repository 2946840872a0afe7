"""Time rivals in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_CALLS_PER_TURN = 3  # the first call of a turn finds its rival's data in the caches, and is not counted


def median_ms(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """The median wall time of each call, which on a GPU includes launching it and waiting for it."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            times[name] += [_seconds(call) for _ in range(_CALLS_PER_TURN)][1:]
    return {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
