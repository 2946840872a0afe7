"""Time calls in turns, so that whatever else the machine is doing falls on all of them alike."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from math import log
from statistics import median
from typing import NamedTuple

from torch_autosched.search.targets.timer import SLOW_S, Stopwatch

RANKING_S, CHOOSING_S = 0.02, 0.1  # at most, for each kernel: as a candidate, and as a finalist
RANKING_PRECISION, _CHOOSING_PRECISION = 0.015, 0.007  # the standard error of a ratio
_LEAST_SHARE = 0.08  # of those seconds, since a few quick runs can agree by chance
_USUAL_SHARE = 0.3
_LEAST_S = 1e-9  # a launch with an empty grid may take no time at all
_SURE_ERRORS = 4  # standard errors
_FEWEST_RUNS, _MOST_RUNS = 3, 200
_ERROR_PER_DEVIATION = 1.4826 * 1.2533  # for normal noise: to a standard deviation, then from mean to median


class Timing(NamedTuple):
    us: float
    noise: float  # the relative standard error, against the other calls of the same rounds


IsSettled = Callable[[Sequence[Timing]], bool]


def time_calls(calls: Sequence[Stopwatch], seconds_each: float, is_settled: IsSettled | None = None) -> list[Timing]:
    """Each call's time. The rounds end early once that `is_settled`."""
    start, rng, times = time.perf_counter(), random.Random(0), list[list[float]]()
    next_look = _FEWEST_RUNS
    while True:
        times.append(row := [0.0] * len(calls))
        for n in rng.sample(range(len(calls)), len(calls)):  # a call's time depends on which one came before it
            row[n] = max(calls[n](), _LEAST_S)
        spent = (time.perf_counter() - start) / (seconds_each * len(calls))
        if len(times) == 2 and min(row) > SLOW_S:
            return _timings(times[1:])
        counted = times[1:] if len(times) > _FEWEST_RUNS else times  # the first round warms up
        if len(times) > _MOST_RUNS or (len(times) >= _FEWEST_RUNS and spent >= 1):
            return _timings(counted)
        if is_settled and len(times) >= next_look and spent >= _LEAST_SHARE:
            if is_settled(timings := _timings(counted)):
                return timings
            next_look = len(times) * 3 // 2


def is_decided(timing: Timing, rival: Timing, precision: float) -> bool:
    """Whether more runs would show nothing new: one of the two is surely faster, or both are known well."""
    return timing.noise + rival.noise <= max(precision, abs(log(timing.us / rival.us)) / _SURE_ERRORS)


def has_a_winner(timings: Sequence[Timing]) -> bool:
    leader = min(timings)
    return all(timing is leader or is_decided(timing, leader, _CHOOSING_PRECISION) for timing in timings)


def _timings(times: Sequence[Sequence[float]]) -> list[Timing]:
    """A call's time is its median share of a round, of the lower quartile of the rounds' times.

    Interference only ever adds time, and changes little within one round.
    """
    totals = [sum(row) for row in times]
    shares = [[seconds / total for seconds, total in zip(column, totals)] for column in zip(*times)]
    round_us = sorted(totals)[len(totals) // 4] * 1e6
    return [Timing(median(column) * round_us, _error_of_median(column)) for column in shares]


def _error_of_median(values: Sequence[float]) -> float:
    """Relative, and from the median deviation, which ignores the rounds that an interrupt spoilt."""
    middle = median(values)
    return _ERROR_PER_DEVIATION * median(abs(value / middle - 1) for value in values) / len(values) ** 0.5


def expected_seconds(time_us: float, seconds_each: float) -> float:
    """Roughly what checking one kernel and timing it with `time_calls` will take."""
    run_s = 2 * time_us / 1e6
    return 0.01 + 2 * run_s + max(_FEWEST_RUNS * run_s, min(_USUAL_SHARE * seconds_each, _MOST_RUNS * run_s))
