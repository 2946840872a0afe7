"""How much of a tuned call's time its generated kernels take. FLOPs would hide a slow operator that does few."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from torch_autosched.comparing.race import Entrant, random_state_kept, seconds_of
from torch_autosched.graph.runtime.probes import Probes
from torch_autosched.session.session import Session
from torch_autosched.session.suspects import with_probes

_MOST_TURNS, _ENOUGH_SECONDS = 5, 0.2


def generated_and_total_seconds(session: Session, tuned: Entrant, is_quick: bool) -> tuple[float, float]:
    """One that is not quick, such as a whole workload, goes without a warm-up."""
    runs: list[float] = []

    def timed(launcher: Callable[..., Any], *tensors: Any, sizes: tuple[int, ...]) -> Any:
        results: list[Any] = []
        runs.append(seconds_of(lambda: results.extend(launcher(*tensors, sizes=sizes))))
        return results

    def turn() -> tuple[float, float]:
        runs.clear()
        with random_state_kept():
            total = seconds_of(tuned())
        return sum(runs), total

    with with_probes(session, Probes(around_runs=lambda launcher: partial(timed, launcher))):
        if is_quick:
            turn()  # the first call of a graph looks up its frozen values
        turns = [turn()]
        while len(turns) < _MOST_TURNS and sum(total for _, total in turns) < _ENOUGH_SECONDS:
            turns.append(turn())
    generated, total = map(median, zip(*turns))
    return generated, total
