"""Keep a graph's kernels for a smaller range only if those for a larger one would be noticeably slower there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from torch_autosched.choices import ON_A_VARIANT
from torch_autosched.comparing.race import race
from torch_autosched.graph.writes import has_other_mutations, written_inputs
from torch_autosched.log import LOGGER
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.errors import surviving
from torch_autosched.search.store.records import Verdict
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.session import Session

_MOST_LOSS = 0.03
_WORK_FOR_A_SECOND = 2e7  # of one task, for each second of the budget and each thread
_RACE_SECONDS = 1.0  # for each variant


def drop_unproven_variants(session: Session) -> None:
    """Before anything is built, where nothing will be measured: a variant stays if an earlier race has kept it."""
    for smaller, larger in _pairs(session):
        verdict = None
        with surviving("stored comparisons of ranges are not used"):
            verdict = session.kernels.database.verdict(_key(session, smaller, larger))
        if not (verdict and _gains(verdict)):
            _drop(session, smaller, larger)


def leave_out_what_is_too_slow_to_search(session: Session) -> None:
    """On the host, checking and timing the kernels for a large range once could take the whole budget."""
    if (seconds := session.budget.seconds) is None or session.budget.is_spent:
        return
    for larger in dict.fromkeys(larger for _, larger in _pairs(session)):
        target = larger.setting.target
        heaviest = max((site.task.work for site in larger.extraction.sites), default=0)
        if target.is_on_host and heaviest > _WORK_FOR_A_SECOND * seconds * backend_of(target).host_threads(target):
            larger.is_searched = False
            tops = " x ".join(map(str, larger.sizes.tops.values()))
            session.choices.note(f"The budget is too small to search the kernels for sizes up to {tops}")


def drop_needless_variants(session: Session, inputs: Mapping[Compiled, Sequence[Any]]) -> None:
    """Each one races on the `inputs` of a call that it has served. One with none, or with side effects, stays."""
    graphs = len(session.graphs)
    for smaller, larger in _pairs(session):
        if smaller not in inputs or has_other_mutations(smaller.traced.graph):
            continue
        with torch.no_grad():
            entrants = [partial(_call, graph, inputs[smaller]) for graph in (larger, smaller)]
            verdict = race(entrants[0], entrants[1], _RACE_SECONDS)
        with surviving("the comparison of two ranges is not stored"):
            session.kernels.database.set_verdict(_key(session, smaller, larger), verdict)
        LOGGER.info(
            "with the sizes up to %s, their own kernels take %.0f us and those for up to %s take %.0f us",
            *(list(smaller.sizes.tops.values()), verdict.tuned_us, list(larger.sizes.tops.values())),
            verdict.original_us,
        )
        if not _gains(verdict):
            _drop(session, smaller, larger)
    if len(session.graphs) < graphs:
        session.settle_again()
        session.kernels.forget_all_but(session.choices.tasks)


def unwritten(graph: Compiled, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with copies of those that the graph changes."""
    written = written_inputs(graph.traced.graph)
    return [_copy_of(value) if position in written else value for position, value in enumerate(inputs)]


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def _call(graph: Compiled, inputs: Sequence[Any]) -> Callable[[], object]:
    return partial(graph.run, unwritten(graph, inputs))


def _pairs(session: Session) -> Iterator[tuple[Compiled, Compiled]]:
    """Each variant, largest first, with the range that would serve in its place by then."""
    router = session.router
    for key, graph in sorted(router.graphs.items(), key=lambda item: -item[1].sizes.volume):
        ranges = router.ranges_of(key, router.sources[key.graph])
        larger = [other for other in ranges if other is not graph and other.sizes.covers(graph.sizes.tops, ())]
        if alike := [other for other in larger if other.sizes.fixed == graph.sizes.fixed]:
            yield graph, alike[0]


def _key(session: Session, smaller: Compiled, larger: Compiled) -> str:
    return ON_A_VARIANT + session.referee.key([smaller, larger], with_calls=False)


def _gains(verdict: Verdict) -> bool:
    return verdict.original_us > (1 + _MOST_LOSS) * verdict.tuned_us


def _drop(session: Session, smaller: Compiled, larger: Compiled) -> None:
    larger.calls += smaller.calls
    larger.is_searched |= smaller.is_searched
    session.router.drop(smaller)
