"""Get ATen graphs from Dynamo and AOTAutograd, and run each through a session.

Dynamo shares compiled code among the instances of a class, and stops compiling a function once it has seen
a few different backends. So every `optimize` uses one backend, whose graphs hold no weights and no kernels:
at each call they look up the session of the wrapper that is running.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from torch_autosched.graph.nodes import is_static, value_of
from torch_autosched.ops.decompositions import decompositions
from torch_autosched.search.scheduler import Budget
from torch_autosched.session import Compiled, Session

MAX_SHAPES = 16  # of one graph with run-time sizes, each of which gets kernels of its own
ACTIVE_SESSION: ContextVar[Session | None] = ContextVar("autosched_session", default=None)


class Frame:
    """The forward graph, and perhaps a backward one, of one piece of Python that Dynamo traced.

    `allowance` is asked once, at the first call, for what a search may spend.
    """

    def __init__(self, session: Session | None = None, allowance: Callable[[], Budget] | None = None) -> None:
        self.owner = self.latest_session = session
        self.allowance = allowance
        self.graphs: list[CapturedGraph] = []

    def compile(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        def capture(graph: GraphModule, _: object) -> CapturedGraph:
            self.graphs.append(CapturedGraph(graph, self))
            return self.graphs[-1]

        # By default the backward graph appears at the first backward pass, too late to share the search.
        with functorch_config.patch(force_non_lazy_backward_lowering=True):
            return aot_autograd(fw_compiler=capture, decompositions=decompositions())(module, example_inputs)


class CapturedGraph:
    def __init__(self, module: GraphModule, frame: Frame) -> None:
        self._boxed_call = True  # on the instance, so that the wrappers around a backward graph copy it
        self._module = module
        self._frame = frame
        self._is_forward = not frame.graphs
        values = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        self._varying = [position for position, value in enumerate(values) if _is_symbolic(value)]

    def __call__(self, args: list[Any]) -> Any:
        frame = self._frame
        if self._is_forward:  # backward runs outside the wrapper's call, perhaps on another thread
            frame.latest_session = frame.owner or ACTIVE_SESSION.get()
        session = frame.latest_session
        if session is None:
            return self._module.forward(*args)
        key = (self, *(_sizes(args[position]) for position in self._varying))
        compiled = session.graphs.get(key) or self._add(session, key, args)
        if compiled and session.is_capturing:
            for graph in [compiled, *(session.graphs.get((other,)) for other in frame.graphs[1:] if self._is_forward)]:
                if graph:
                    graph.calls += 1
        return (compiled.run if compiled else self._module.forward)(*args)

    def _add(self, session: Session, key: Hashable, args: Sequence[Any]) -> Compiled | None:
        with session.lock:
            if key not in session.graphs and (module := self._specialised(session, args)):
                inputs = zip(module.graph.find_nodes(op="placeholder"), args)
                session.add(key, module, {node for node, arg in inputs if isinstance(arg, torch.nn.Parameter)})
                for backward in self._frame.graphs[1:] if self._is_forward else ():
                    if not backward._varying and (backward,) not in session.graphs:
                        session.add((backward,), backward._module, ())
                if not session.is_capturing:
                    allowance, self._frame.allowance = self._frame.allowance, None
                    session.settle(allowance() if allowance else None)
            return session.graphs.get(key)

    def _specialised(self, session: Session, args: Sequence[Any]) -> GraphModule | None:
        """The graph with this call's sizes as constants."""
        if not self._varying:
            return self._module
        if sum(isinstance(key, tuple) and key[0] is self for key in session.graphs) >= MAX_SHAPES:
            session.note_fallback("a whole graph", f"it has run with more than {MAX_SHAPES} different sizes")
            return None
        try:
            with torch.no_grad():
                trace = make_fx(self._module, tracing_mode="fake", _allow_non_fake_inputs=True)
                return trace(*(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args))
        except Exception as error:
            session.note_fallback("a whole graph", f"its sizes cannot be fixed: {type(error).__name__}")
            return None


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not is_static(value)
    return isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))


def _sizes(arg: Any) -> Hashable:
    return (arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else arg


def shared_backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return Frame().compile(module, example_inputs)


def _report_recompile_limit(record: logging.LogRecord) -> bool:
    """Past its limit Dynamo runs a function uncompiled, and says so only in this log."""
    session = ACTIVE_SESSION.get()
    if session and record.levelno >= logging.WARNING and "recompile_limit" in record.getMessage():
        reason = "Dynamo reached its recompile limit, so some calls run uncompiled"
        session.note_fallback("a whole function", reason)
        warnings.warn(f"{reason}; run with TORCH_LOGS=recompiles to see why", stacklevel=1)
    return True


logging.getLogger("torch._dynamo.convert_frame").addFilter(_report_recompile_limit)
