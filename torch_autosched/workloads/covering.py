"""Trace all that a kind of call may reach, by trying it at the corners and along the edges of its range."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from torch_autosched.capture.dynamo import Visit, observing
from torch_autosched.capture.modes import Modes
from torch_autosched.comparing.example import Example, Wrap
from torch_autosched.comparing.race import random_state_kept
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.session.survey import Survey
from torch_autosched.torch_internals import tree_map_only
from torch_autosched.workloads.calls import Call
from torch_autosched.workloads.kinds import CallKind, Point
from torch_autosched.workloads.wrapper import PreparedWrapper

MOST_TRACES, _MOST_REFUSALS = 64, 8  # for one kind


@dataclass
class Forward:
    """Calls the `forward` of one of a model's modules. A copy of it calls a copy of the model."""

    model: Any
    path: str
    modes: Modes
    has_inference_tensors: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = module_at(self.model, self.path)
        with self.modes.entered(module):
            if self.has_inference_tensors:
                args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.clone, (args, kwargs))
            return (module.forward if isinstance(module, torch.nn.Module) else module)(*args, **kwargs)


def module_at(model: Any, path: str) -> Any:
    return model.get_submodule(path) if path else model


def example_of(model: Any, call: Call, has_inference_tensors: bool = False) -> Example:
    forward = Forward(model, call.module, call.modes, has_inference_tensors)
    return Example(forward, tuple(call.args), call.kwargs, wants_grad=call.modes.has_grad)


def tuned_by(wrapper: PreparedWrapper) -> Wrap:
    return lambda forward: replace(forward, model=wrapper.wrap(forward.model))


def is_accepted(model: Any, call: Call, wrap: Wrap = lambda forward: forward, **options: bool) -> bool:
    """Whether a made-up call returns. A model need not take every size in between two that it has taken."""
    try:
        example_of(model, call, **options).run(wrap)
    except (Warning, MemoryError):
        raise
    except Exception:
        return False
    return True


class _Stop(BaseException):
    """Not an `Exception`, so that nothing on its way out takes it for a fault."""


def visit_of(wrapper: PreparedWrapper, model: Any, call: Call, may_trace: bool = False) -> Visit | None:
    """The call stops just before its graph would run, and so changes nothing. None unless it is one traced graph."""

    def stop(visit: Visit) -> None:
        raise _Stop(visit)

    module = module_at(model, call.module)
    try:
        with call.modes.entered(module), observing(stop):
            if may_trace:
                with random_state_kept():
                    wrapper.trace_and_call(module, call)
            else:
                wrapper.call_if_traced(module, tuple(call.args), call.kwargs, call.module)
    except _Stop as stopped:
        return stopped.args[0]
    except (Warning, MemoryError, AutoschedError):
        raise
    except Exception:  # tracing raises the model's own error at sizes that it does not take
        return None
    return None


def cover(wrapper: PreparedWrapper, survey: Survey, model: Any, kind: CallKind, is_weighed: bool) -> None:
    """If it `is_weighed`, the survey gets the kind's counts from here, as no real calls of it will follow."""
    visit = partial(visit_of, wrapper, model)
    run = partial(is_accepted, model, wrap=tuned_by(wrapper))
    sample = kind.samples[0].copied()
    if not (visit(sample) or visit(sample, may_trace=True)):
        _cover_with_breaks(kind, run)
        return
    traces = refusals = 0

    def reach(point: Point, is_corner: bool) -> None:
        nonlocal traces, refusals
        if visit(call := kind.call_at(point, has_values=False)) or traces == MOST_TRACES:
            return
        if is_corner or refusals < _MOST_REFUSALS:
            is_traced = bool(visit(call, may_trace=True)) or (is_corner and run(kind.call_at(point)))
            traces, refusals = traces + is_traced, refusals + (not is_traced)

    for point in kind.corners():
        reach(point, is_corner=True)
    for point in kind.edges():
        reach(point, is_corner=False)
    if traces == MOST_TRACES:
        wrapper.session.choices.note(f"Tracing stopped at {traces} graphs for one kind of call; PyTorch runs the rest")
    for point, survey.weight in kind.counts.items() if is_weighed else ():
        visit(kind.call_at(point, has_values=False))
    survey.weight = 0


def _cover_with_breaks(kind: CallKind, run: Callable[..., bool]) -> None:
    """Each graph shows only once those before it have run. Dynamo traces each way of using inference mode apart."""
    # Twice, as Dynamo lets a later graph's sizes vary only when it meets the second, and the first must reach it too.
    for call in (kind.samples[0], *map(kind.call_at, 2 * kind.corners())):
        if run(call) and not call.modes.has_grad:
            for is_on, has_inference_tensors in ((False, False), (True, False), (True, True)):
                modes = replace(call.modes, is_inference_mode=is_on)
                run(replace(call, modes=modes), has_inference_tensors=has_inference_tensors)
