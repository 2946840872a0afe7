"""The entry point behind `torch.compile(model, backend="autosched", options={...})`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from torch_autosched.capture.dynamo import SESSIONS_BY_PLACE, Frame
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import Options
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.session import Session

_RACE_SHARE = 0.1
_NOT_REPEATABLE = "a graph records gradients or changes its inputs"


def autosched(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    if mode is not None:
        raise AutoschedError(f"this backend has no mode {mode!r}; pass options such as {{'budget_s': 120}}")
    # Dynamo wraps the backend once for each call of torch.compile, so that wrapper stands for the model.
    tracer = InstructionTranslator.current_tx()
    model: Any = tracer.output.compiler_fn
    if "_autosched" not in vars(model):
        model._autosched = Session(Options.parse(options or {}, without=["dynamic"])), set()
    session, traced_code = model._autosched
    is_recompile = tracer.f_code in traced_code
    traced_code.add(tracer.f_code)
    SESSIONS_BY_PLACE[f"{tracer.f_code.co_filename}:{tracer.f_code.co_firstlineno}"] = session
    more_may_follow = tracer.output.compile_subgraph_reason.graph_break

    def allowance() -> Budget:
        share = session.budget.half() if more_may_follow else replace(session.budget)
        share.spend(_RACE_SHARE * (share.seconds or 0) * (session.may_race and frame.is_repeatable), 0)
        return share

    frame = Frame(session, None if is_recompile else allowance)
    return _the_faster(module.forward, frame.compile(module, example_inputs), frame, session)


def _the_faster(
    original: Callable[..., Any], tuned: Callable[..., Any], frame: Frame, session: Session
) -> Callable[..., Any]:
    """No whole model is in sight here, so each graph meets its own original, after the call that tunes it."""

    chosen: Callable[..., Any]

    def first_call(*args: Any) -> Any:
        nonlocal chosen
        results = tuned(*args)
        with session.lock:
            if chosen is first_call:
                entrants = (lambda: partial(original, *args)), (lambda: partial(tuned, *args))
                keeps = session.conclude(frame.settled(session), entrants if frame.is_repeatable else _NOT_REPEATABLE)
                chosen = original if keeps else tuned
        return results

    chosen = first_call
    return lambda *args: chosen(*args)
