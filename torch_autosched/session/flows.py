"""The two ways in which a session is driven, and how each shares out the budget.

`optimize` sees a whole model before it searches. `torch.compile` sees one graph at a time, at its first call.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch_autosched.comparing.example import Example, Wrap
from torch_autosched.comparing.race import Entrant, reserved_seconds
from torch_autosched.faults import brief
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.checking import check_model
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.session import Session
from torch_autosched.session.time_share import generated_and_total_seconds
from torch_autosched.session.verdicts import Entrants
from torch_autosched.torch_internals import graph_breaks

_RACE_SHARE = 0.1  # of a graph's allowance
_NOT_REPEATABLE = "a graph records gradients or changes its inputs"


def capture_example(session: Session, example: Example, tuned: Wrap) -> None:
    """Make the example call, so that the session sees all its graphs."""
    session.is_capturing = True
    try:
        with noting_graph_breaks(session):
            example.run(tuned)
    finally:
        session.is_capturing = False


@contextmanager
def noting_graph_breaks(session: Session) -> Iterator[None]:
    earlier_breaks = graph_breaks()
    yield
    for message in graph_breaks() - earlier_breaks:
        session.choices.note_fallback("Python code", f"Dynamo cannot trace it: {message.strip().splitlines()[0]}")


def tune_captured(session: Session, example: Example, tuned: Wrap) -> bool:
    """Search for the captured graphs. Returns whether to keep the original, as the result is wrong or no faster."""
    graphs = session.graphs
    entrants = search(session, example, tuned)
    is_wrong = bool(graphs) and not check_model(session, example, tuned, has_run_eager=isinstance(entrants, tuple))
    if isinstance(entrants, tuple) and session.has_searched and not is_wrong and len(session.graphs) == len(graphs):
        time_generated_kernels(session, entrants[1])
    return session.conclude(graphs, entrants, is_wrong)


def search(session: Session, example: Example, tuned: Wrap) -> Entrants:
    """Settle all graphs, but keep some of the budget for a race on the example. Returns the entrants for that."""
    allowance, call_s = replace(session.budget), None
    entrants: Entrants = "nothing was searched"
    if session.referee.wants_a_race(session.graphs) and session.router.pending_tasks() and not allowance.is_spent:
        start = time.monotonic()
        try:
            call_s = example.rehearse()
            entrants = partial(example.prepared, lambda model: model), partial(example.prepared, tuned)
        except Exception as error:  # such as a backward pass that PyTorch does not implement
            entrants = f"the original raised {brief(error)}"
        session.budget.spend(time.monotonic() - start, 0)
    if session.budget.seconds and call_s:
        allowance.seconds = session.budget.seconds - reserved_seconds(call_s, session.budget.seconds)
    session.settle(allowance)
    session.warn_about_idle_options()
    return entrants


def time_generated_kernels(session: Session, tuned: Entrant, is_quick: bool = True) -> None:
    with session.faults.contained("timing the generated kernels", "the report gives only their share of the FLOPs"):
        start = time.monotonic()
        session.choices.generated_s, session.choices.total_s = generated_and_total_seconds(session, tuned, is_quick)
        session.budget.spend(time.monotonic() - start, 0)


def allowance_for_graph(session: Session, more_may_follow: bool, is_repeatable: bool) -> Budget:
    """What one graph's search may spend under `torch.compile`."""
    allowance = session.budget.half() if more_may_follow else replace(session.budget)
    if allowance.seconds and session.referee.may_race and is_repeatable:
        allowance.spend(_RACE_SHARE * allowance.seconds, 0)
    return allowance


def keeps_original_graph(
    session: Session,
    graphs: Sequence[Compiled],
    original: Callable[[], object],
    tuned: Callable[[], object],
    is_repeatable: bool,
) -> bool:
    """No whole model is in sight under `torch.compile`, so each graph is timed against its own original."""
    if any(graph.draws_its_own_numbers for graph in graphs):
        # Checkpointing repeats a call with gradients on. That is another graph, and must draw the same numbers.
        session.conclude(graphs, "a graph draws random numbers of its own")
        return False
    return session.conclude(graphs, (lambda: original, lambda: tuned) if is_repeatable else _NOT_REPEATABLE)
