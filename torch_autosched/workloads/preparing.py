"""How `optimize` goes about a workload or declared ranges: trace all, search once, then check and trim."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_autosched.capture.dynamo import Visit, observing
from torch_autosched.capture.skeleton import Skeleton
from torch_autosched.comparing.example import Example
from torch_autosched.comparing.race import Entrant, random_state_kept
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.errors import AutoschedError, InexactWeightError
from torch_autosched.session.checking import check_model
from torch_autosched.session.flows import noting_graph_breaks, search, time_generated_kernels
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.session import Session
from torch_autosched.session.survey import Survey
from torch_autosched.session.variants import (
    drop_needless_variants,
    drop_unproven_variants,
    leave_out_what_is_too_slow_to_search,
    unwritten,
)
from torch_autosched.torch_internals import without_modes
from torch_autosched.workloads.calls import Call
from torch_autosched.workloads.covering import cover, example_of, is_accepted, tuned_by, visit_of
from torch_autosched.workloads.kinds import CallKind
from torch_autosched.workloads.recording import Recorder
from torch_autosched.workloads.wrapper import PreparedWrapper

Workload = Callable[[Any], object]


@dataclass
class _Use:
    """A workload's use of a model. A copy of it uses a copy of the model, and the very same workload."""

    model: Any
    workload: Workload

    def __call__(self) -> None:
        self.workload(self.model)


def for_a_workload(model: Any, session: Session, workload: Workload) -> PreparedWrapper:
    """The workload runs twice, on copies: once to show its kinds of call, and once while those are traced."""
    whole = Example(_Use(model, lambda model: workload(model)), (), {}, wants_grad=torch.is_grad_enabled())
    recorder, used = Recorder(), []

    def recorded(use: _Use) -> _Use:
        used.append(use.model)
        return _Use(recorder.wrap(use.model), use.workload)

    whole.rehearse(recorded)
    as_left = used[-1]  # in the state that its calls leave it in, such as with attributes that are made on demand
    if not (kinds := recorder.kinds(partial(is_accepted, as_left))):
        raise AutoschedError("the workload never calls the model that it is given, nor any of its submodules")
    wrapper = PreparedWrapper(model, session, kinds)
    entrant = partial(whole.prepared, lambda use: _Use(wrapper.wrap(use.model), use.workload))
    session.survey = survey = Survey()
    with noting_graph_breaks(session), collector_paused():
        for kind in kinds:
            cover(wrapper, survey, as_left, kind, is_weighed=not recorder.has_seen(kind))
            sample = kind.samples[0].copied()
            if visit_of(wrapper, as_left, sample) and not visit_of(wrapper, model, sample):
                cover(wrapper, survey, model, kind, is_weighed=False)  # Dynamo tells the model from its copy
        survey.weight = 1
        with random_state_kept():
            entrant()()
    if not survey.has_calls and session.router.sources:
        raise AutoschedError("the workload is run twice, and made no call the second time; is its iterator used up?")
    _tune(wrapper, model, as_left, kinds, entrant, is_declared=False)
    return wrapper


def for_declared_ranges(model: Any, session: Session, kind: CallKind) -> PreparedWrapper:
    wrapper = PreparedWrapper(model, session, [kind])
    example, tuned = example_of(model, kind.samples[0]), tuned_by(wrapper)
    session.survey = survey = Survey()
    with noting_graph_breaks(session), collector_paused():
        survey.weight = 1
        example.run(tuned)
        survey.weight = 0
        cover(wrapper, survey, model, kind, is_weighed=False)
    _tune(wrapper, model, model, [kind], partial(example.prepared, tuned), is_declared=True)
    return wrapper


def _tune(
    wrapper: PreparedWrapper, model: Any, as_left: Any, kinds: Sequence[CallKind], entrant: Entrant, is_declared: bool
) -> None:
    session, tuned = wrapper.session, tuned_by(wrapper)
    assert session.survey is not None
    is_served = session.kernels.server is not None
    session.survey.add_ranges(session.router, is_declared, with_variants=not is_served)
    session.survey, session.is_prepared = None, True
    session.require_tasks_on_its_device()
    if session.budget.is_spent and not is_served:
        drop_unproven_variants(session)
    leave_out_what_is_too_slow_to_search(session)
    heaviest = max(kinds, key=lambda kind: kind.work)
    entrants = search(session, example_of(as_left, heaviest.samples[len(heaviest.samples) // 2]), tuned)

    calls, inputs = _calls_that_reach_all(wrapper, as_left, kinds)
    is_wrong = not all(check_model(session, example_of(as_left, call), tuned, not is_declared) for call in calls)
    if session.has_searched and not is_wrong:
        start = time.monotonic()
        drop_needless_variants(session, inputs)
        session.budget.spend(time.monotonic() - start, 0)
        if isinstance(entrants, tuple):
            time_generated_kernels(session, entrant, is_quick=is_declared)
    wrapper.keeps_original = session.conclude(session.graphs, entrants, is_wrong)
    wrapper.forget_samples()
    dense = (call.copied() for call in calls)
    wrapper.calls = [Skeleton(call.module, tuple(call.args), call.kwargs, call.modes) for call in dense]
    for call in [] if wrapper.keeps_original else calls:
        visit = visit_of(wrapper, model, call)
        try:
            _freeze_ahead(visit)
        except InexactWeightError:
            session.stop_compacting()
            _freeze_ahead(visit)
    gc.collect()  # tracing has made a full scan overdue, and it would stop some early request for most of a second


def _calls_that_reach_all(
    wrapper: PreparedWrapper, model: Any, kinds: Sequence[CallKind]
) -> tuple[list[Call], dict[Compiled, list[Any]]]:
    """Few and small ones, real where that can be; and for each graph, the inputs that it got in one of them."""
    calls, inputs = list[Call](), dict[Compiled, list[Any]]()

    def note(reached: dict[Compiled, list[Any]], visit: Visit) -> Any:
        if visit.compiled and visit.compiled not in reached:
            with without_modes():
                reached[visit.compiled] = unwritten(visit.compiled, visit.args)
        return visit.run(visit.args)

    for call, is_real in _candidates(kinds):
        if inputs.keys() >= set(wrapper.session.graphs):
            break
        if (visit := visit_of(wrapper, model, call)) and visit.compiled in inputs:
            continue
        if not (is_real or is_accepted(model, call)):
            continue
        reached: dict[Compiled, list[Any]] = {}
        with observing(partial(note, reached)):
            is_accepted(model, call, tuned_by(wrapper))  # the check will deal with a kernel that raises
        if reached.keys() - inputs.keys():
            calls.append(call)
            inputs = reached | inputs
    return calls, inputs


def _candidates(kinds: Sequence[CallKind]) -> Iterator[tuple[Call, bool]]:
    for kind in kinds:
        yield from ((sample, True) for sample in kind.samples)
    for kind in kinds:
        yield from ((kind.call_at(point), False) for point in kind.smallest_first())


def _freeze_ahead(visit: Visit | None) -> None:
    """So that the first real call does not wait for its weights to be folded and repacked."""
    if visit and visit.compiled and (graph := visit.compiled.substituted) and graph.frozen.recipes:
        with torch.no_grad():
            graph.frozen(visit.args)
