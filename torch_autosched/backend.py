"""The entry point behind `torch.compile(model, backend="autosched", options={...})`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from torch_autosched.dynamo import Frame
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import Options
from torch_autosched.search.scheduler import Budget
from torch_autosched.session import Session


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
    more_may_follow = tracer.output.compile_subgraph_reason.graph_break

    def allowance() -> Budget:
        return session.budget.half() if more_may_follow else Budget(session.budget.seconds, session.budget.trials)

    return Frame(session, None if is_recompile else allowance).compile(module, example_inputs)
