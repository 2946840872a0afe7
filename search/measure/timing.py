"""Time calls in turns, so that whatever else the machine is doing falls on all of them alike."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from torch_autosched.search.targets.timer import SLOW_S, Stopwatch

RANKING_S, CHOOSING_S = 0.02, 0.1  # for each kernel: as a candidate, and as a finalist
_FEWEST_RUNS, _MOST_RUNS = 3, 200
_ERROR_PER_DEVIATION = 1.4826 * 1.2533  # for normal noise: to a standard deviation, then from mean to median


class Timing(NamedTuple):
    us: float
    noise: float  # the relative standard error, against the other calls of the same rounds


def time_calls(calls: Sequence[Stopwatch], seconds_each: float) -> list[Timing]:
    """Each call's time: its median share of a round, of the lower quartile of the rounds' times.

    Interference only ever adds time, and changes little within one round.
    """
    start = time.perf_counter()
    warm_up = [call() for call in calls]
    one_round = time.perf_counter() - start
    wanted = int(seconds_each * len(calls) / one_round)
    rounds = 1 if min(warm_up) > SLOW_S else max(_FEWEST_RUNS, min(wanted, _MOST_RUNS))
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
