"""The entry point behind `torch.compile(model, backend="autosched", options={...})`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from torch_autosched.capture.dynamo import SESSIONS_BY_PLACE, Frame
from torch_autosched.capture.tracing import Tracing
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import MODES, Options
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.flows import allowance_for_graph, keeps_original_graph
from torch_autosched.session.session import Session
from torch_autosched.torch_internals import frame_being_traced


def autosched(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    if mode not in (None, *MODES):
        raise AutoschedError(f"this backend has no mode {mode!r}; use one of {', '.join(MODES)}, or pass options")
    options = {**MODES[mode or "default"], **(options or {})}
    traced = frame_being_traced()
    if "_autosched" not in vars(traced.owner):
        traced.owner._autosched = Session(Options.parse(options, without=["dynamic"])), set()
    session, seen_code = traced.owner._autosched
    is_recompile = traced.code in seen_code
    seen_code.add(traced.code)
    SESSIONS_BY_PLACE[f"{traced.code.co_filename}:{traced.code.co_firstlineno}"] = session
    more_may_follow = traced.ends_in_graph_break

    def allowance() -> Budget:
        return allowance_for_graph(session, more_may_follow, frame.is_repeatable)

    frame = Frame(Tracing.of(session.options), session, None if is_recompile else allowance)
    return _the_faster(module.forward, frame.compile(module, example_inputs), frame, session)


def _the_faster(
    original: Callable[..., Any], tuned: Callable[..., Any], frame: Frame, session: Session
) -> Callable[..., Any]:
    """Which of the two that is becomes known after the first call, which tunes the graph."""

    chosen: Callable[..., Any]

    def first_call(*args: Any) -> Any:
        nonlocal chosen
        results = tuned(*args)
        with session.lock:
            if chosen is first_call:
                calls = partial(original, *args), partial(tuned, *args)
                keeps = keeps_original_graph(session, frame.settled(session), *calls, frame.is_repeatable)
                chosen = original if keeps else tuned
        return results

    chosen = first_call
    return lambda *args: chosen(*args)
