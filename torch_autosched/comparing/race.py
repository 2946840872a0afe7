"""Time a tuned model against its original, in the caller's process."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

import numpy as np
import torch

from torch_autosched.search.store.records import Verdict

_WARM_UPS, _FEWEST_TURNS, _MOST_TURNS = 2, 3, 31  # a CUDA graph is recorded at the second call
_CLEAR = 1.2  # a ratio that every turn shows needs no more turns
_MOST_SHARE = 0.25  # of a budget
_LEAST_SECONDS = 0.5  # one turn of a small model would be mostly noise
_ENOUGH_SECONDS = 10  # with no budget, a slow model gets only the fewest turns

Entrant = Callable[[], Callable[[], object]]  # sets up one call, which takes time that does not count


def reserved_seconds(call_s: float, budget_s: float) -> float:
    """What to keep of a budget for the race, where one call of the original takes so long."""
    return min(_MOST_SHARE * budget_s, 0.1 + 2 * (_WARM_UPS + 2 * _FEWEST_TURNS) * call_s)


def race(original: Entrant, tuned: Entrant, seconds: float | None) -> Verdict:
    """It times one turn after one warm-up, even if a search has overrun and left it no time."""
    start, warm_ups, turns = time.monotonic(), _WARM_UPS, list[tuple[float, float]]()
    while len(turns) < _MOST_TURNS and not _is_clear(turns):
        began = time.monotonic()
        turn = _seconds_of_one(original), _seconds_of_one(tuned)
        turns, warm_ups = (turns, warm_ups - 1) if warm_ups else ([*turns, turn], 0)
        if seconds is not None and 2 * time.monotonic() - began - start > max(seconds, _LEAST_SECONDS):
            if turns:
                break
            warm_ups = 0
        if seconds is None and len(turns) >= _FEWEST_TURNS and time.monotonic() - start > _ENOUGH_SECONDS:
            break
    return Verdict(*(median(column) * 1e6 for column in zip(*turns)))


def _seconds_of_one(entrant: Entrant) -> float:
    """Each call draws the same random numbers, and so writes to the same tensors as the rehearsal did."""
    with random_state_kept():
        return seconds_of(entrant())


def _is_clear(turns: list[tuple[float, float]]) -> bool:
    ratios = [original / tuned for original, tuned in turns]
    return len(turns) >= _FEWEST_TURNS and (min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR)


def seconds_of(call: Callable[[], object]) -> float:
    """Until its work is done on each GPU that this process has memory on, which the current one need not be."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = [gpu for gpu in range(count) if torch.cuda.memory_reserved(gpu)]

    def now() -> float:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
