"""The comparison that ends a task's search: who takes part, and who wins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import hypot
from statistics import median

from torch_autosched.lowering.errors import LoweringError, ScheduleError
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.measure.timing import CHOOSING_S, expected_seconds
from torch_autosched.search.store.records import Record, Winner
from torch_autosched.search.store.trials import GENERATED, TrialsInMemory
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import has_failed, replay

_FINALISTS = 4
_CLOSE = 1.2  # a candidate measured within this of the best may only have been unlucky
_TIE = 1.005  # goes to the default schedule


def _close_to_best(history: TrialsInMemory) -> list[Record]:
    best = list(islice(history.fastest_first(*GENERATED), _FINALISTS))
    return [r for r in best if (r.measurement.time_us or 0) <= _CLOSE * (best[0].measurement.time_us or 0)]


def finalists(task: Task, history: TrialsInMemory, holder: Winner | None) -> dict[Candidate, str]:
    """The fastest few, the last winner and the default schedule, each with its source."""
    found: dict[str, tuple[Candidate, str]] = {}
    entrants: list[Record | Winner | None] = [holder, *_close_to_best(history), history.last_passed("default")]
    for entrant in filter(None, entrants):
        with suppress(ScheduleError, LoweringError):
            candidate = Candidate(replay(task, entrant.trace))
            if not has_failed(history, candidate):
                found[candidate.fingerprint] = candidate, entrant.source
    return dict(found.values())


def finalists_seconds(trial_seconds: Sequence[float], is_on_host: bool) -> float:
    """For each, going by what the runner took for the task's trials. The first of those also made its references."""
    later = list(trial_seconds)[1:]
    if not is_on_host:  # checking a kernel and emptying the cache take far longer than the kernel does
        return min(trial_seconds, default=0.0)
    # The busier a processor is, the more runs a time takes, and finalists are harder to tell apart than trials.
    return min(3 * median(later), min(later) + CHOOSING_S) if later else 0.0


def comparing_seconds(history: TrialsInMemory, with_library: bool, least_seconds_each: float) -> float:
    times = [record.measurement.time_us or 0 for record in _close_to_best(history)]
    if not times:
        return 0.0
    return (len(times) + 1 + with_library) * max(expected_seconds(times[0], CHOOSING_S), least_seconds_each)


def winner_among(
    sources: Mapping[Candidate, str], results: Sequence[Measurement], library: Measurement | None
) -> Winner | None:
    timed = [(r.time_us, r.noise, source, c) for r, (c, source) in zip(results, sources.items()) if r.time_us]
    if not timed:
        return None
    time_us, noise, source, candidate = min(timed, key=lambda entry: entry[0] * (1 if entry[2] == "default" else _TIE))
    default_us = next((time_us for time_us, _, source, _ in reversed(timed) if source == "default"), None)
    library_us, library_noise = (library.time_us, library.noise) if library else (None, 0.0)
    return Winner(source, candidate.trace, time_us, default_us, library_us, hypot(noise, library_noise))
