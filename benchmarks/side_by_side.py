"""Time rivals in turns, so that a noisy machine slows them all alike."""

import statistics
from collections.abc import Callable, Mapping

from torch_autosched.comparing.race import seconds_of

_CALLS_PER_TURN = 3  # the first call of a turn finds its rival's data in the caches, and is not counted


def median_ms(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """The median wall time of each call, which on a GPU includes launching it and waiting for it."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            times[name] += [seconds_of(call) for _ in range(_CALLS_PER_TURN)][1:]
    return {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}
