"""Get ATen graphs from Dynamo and AOTAutograd, and run each through a session.

Dynamo shares compiled code among the instances of a class, and stops compiling a function once it has seen
a few different backends. So all calls of `optimize` that trace alike use one backend, whose graphs hold no
weights and no kernels: at each call they look up the session of the wrapper that is running.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch.fx import GraphModule

from torch_autosched.capture.pure_tracing import static_inputs, traced_if_pure
from torch_autosched.capture.substitutes.substituting import substitutes_in
from torch_autosched.capture.tracing import Tracing
from torch_autosched.exports.serving import MissingKernelError
from torch_autosched.faults import Faults
from torch_autosched.graph.exclusions import label_calls
from torch_autosched.graph.joint import gradient_types, prepared_for_the_cut
from torch_autosched.graph.nodes import first_argument, is_convolution, returns_a_view_of_an_input, tensors_of
from torch_autosched.graph.partition.compact_weights import likely_exact_types
from torch_autosched.graph.partition.extraction import Weights, convolution_precision
from torch_autosched.graph.seeds import merge_seeds
from torch_autosched.graph.sizes import Symbols, Values
from torch_autosched.graph.writes import is_write
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.graphs import Compiled, Run
from torch_autosched.session.session import Session
from torch_autosched.session.sources import GraphKey, Source
from torch_autosched.torch_internals import (
    RECOMPILE_LOGGER,
    ShapeGuards,
    frame_being_traced,
    inputs_being_traced,
    is_autocast_on,
    is_under_a_transform,
    mark_as_taking_a_list,
    through_autograd,
    with_flat_inputs,
    without_autocast,
    without_modes,
)

ACTIVE_SESSION: ContextVar[Session | None] = ContextVar("autosched_session", default=None)
SESSIONS_BY_PLACE: WeakValueDictionary[str, Session] = WeakValueDictionary()  # "file:line" of what the backend traced
_OBSERVER: ContextVar[Callable[[Visit], Any] | None] = ContextVar("autosched_observer", default=None)
ENTRY_NAME = "autosched_"  # starts that of each function through which a wrapper calls its model

_SETTING_DATA = ("set_", "shallow_copy_data_", "resize_storage_bytes_")
# Where an operand's elements lie in memory decides the values of the first three, and the strides of the others.
_SEEING_STRIDES = (
    *("as_strided", "as_strided_copy", "as_strided_scatter"),
    *("slice_scatter", "select_scatter", "diagonal_scatter"),
)


class Visit(NamedTuple):
    """A graph that is about to `run` on `args`. Nothing is `compiled` if it is to run as traced."""

    compiled: Compiled | None
    args: list[Any]
    frame: Frame
    run: Run


@contextmanager
def observing(observer: Callable[[Visit], Any]) -> Iterator[None]:
    """Meanwhile it is called in the place of each graph that this thread would run."""
    token = _OBSERVER.set(observer)
    try:
        yield
    finally:
        _OBSERVER.reset(token)


@dataclass(frozen=True)
class Inputs:
    """What tracing found out about a graph's inputs, by position."""

    static: frozenset[int] = frozenset()  # parameters and buffers
    mutated: frozenset[int] = frozenset()
    are_reshaped: bool = False

    @property
    def change(self) -> bool:
        return bool(self.mutated) or self.are_reshaped


class Frame:
    """The forward graph, and perhaps a backward one, of one piece of Python that Dynamo traced.

    `allowance` is asked once, at the first call, for what a search may spend.
    """

    def __init__(
        self, tracing: Tracing, session: Session | None = None, allowance: Callable[[], Budget] | None = None
    ) -> None:
        self._tracing = tracing
        self.owner = session
        self.latest_session: ref[Session] | None = None  # Dynamo keeps this frame long after the model is gone
        self.awaiting_backward: Session | None = None  # which may come after the model is gone
        self.allowance = allowance
        self.graphs: list[CapturedGraph] = []
        self.guards: ShapeGuards | None = None  # only if it is the whole of a wrapper's call
        self.depends_on_strides = False

    @property
    def is_repeatable(self) -> bool:
        """Whether a call leaves no trace but in the random state."""
        return len(self.graphs) == 1 and not self.graphs[0].inputs.change

    @cached_property
    def takes_copies_of_its_arguments(self) -> bool:
        """Whether a dense copy of an argument does as well as the argument."""
        if self.depends_on_strides:
            return False
        forward = self.graphs[0]
        changes_one = forward.inputs.are_reshaped or not forward.inputs.mutated <= forward.inputs.static
        # What a training graph saves for its backward pass is among its results, and may well be an input.
        return not changes_one and (len(self.graphs) > 1 or not forward.returns_a_view_of_an_input)

    @property
    def _faults(self) -> Faults:
        session = self.owner or ACTIVE_SESSION.get()
        return session.faults if session else Faults()

    def settled(self, session: Session) -> list[Compiled]:
        return [compiled for (graph, *_), compiled in session.router.graphs.items() if graph in self.graphs]

    def compile(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if any(isinstance(value, (list, tuple, dict)) for value in example_inputs):
            return with_flat_inputs(module, example_inputs, self.compile)
        compiled, self.depends_on_strides = None, _depends_on_strides(module)
        with self._faults.contained("tracing a graph", "it stays with PyTorch"):
            compiled = self._traced(module, example_inputs)
        if compiled is None:
            self.graphs.clear()
            return module.forward
        if (traced := frame_being_traced()).code.co_name.startswith(ENTRY_NAME) and not traced.ends_in_graph_break:
            self.guards = ShapeGuards()

        def call(*args: Any) -> Any:
            # Dynamo may reuse this for a call under forward-mode autograd or a functorch transform, which kernels skip.
            return module.forward(*args) if is_under_a_transform() else compiled(*args)

        return call

    @collector_paused()
    def _traced(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        label_calls(module, frame_being_traced().local_variables)
        with substitutes_in(module, self._tracing):
            if (pure := traced_if_pure(module, example_inputs, self._tracing)) is None:
                return self._through_autograd(module, example_inputs)
        graph = self._capture(pure, Inputs(static_inputs(module)))
        return lambda *args: graph(list(args))

    def _through_autograd(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        def forward(graph: GraphModule, _: object) -> CapturedGraph:
            return self._capture(graph, Inputs(*inputs_being_traced()))

        def backward(graph: GraphModule, _: object) -> Callable[..., Any]:
            return torch.compiler.disable(self._capture(graph, Inputs()))

        def prepared(joint: GraphModule) -> GraphModule:
            with self._faults.contained("preparing a training graph", "it is cut as it is"):
                return prepared_for_the_cut(joint)
            return joint

        # An assignment to `.data` can be done only inside the graph. In inference, kernels do the other writes too.
        sets_data = any(_name_of(node.target) in _SETTING_DATA for node in module.graph.nodes)
        tensors = (value for value in example_inputs if isinstance(value, torch.Tensor))
        records_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        keeps_writes = sets_data or not records_gradients
        rules = self._tracing.decompositions(records_gradients)
        return through_autograd(module, example_inputs, forward, backward, rules, keeps_writes, prepared)

    def _capture(self, module: GraphModule, inputs: Inputs) -> CapturedGraph:
        merge_seeds(module)
        if writes := [node for node in module.graph.nodes if is_write(node) and node.users]:
            for write in writes:  # it only returns its first argument, and passes take it to have no readers
                write.replace_all_uses_with(first_argument(write))
            module.recompile()
        self.graphs.append(CapturedGraph(module, inputs, self))
        return self.graphs[-1]


class CapturedGraph:
    def __init__(self, module: GraphModule, inputs: Inputs, frame: Frame) -> None:
        mark_as_taking_a_list(self)
        self.inputs = inputs
        self._module = module
        self._frame = frame
        self._is_forward = not frame.graphs
        self._symbols = Symbols(module.graph)
        convolutions = filter(is_convolution, module.graph.nodes)
        self._has_gpu_convolution = any(tensor.is_cuda for node in convolutions for tensor in tensors_of(node))
        self._gradient_types = {} if self._is_forward else gradient_types(module.graph)

    @property
    def returns_a_view_of_an_input(self) -> bool:
        return returns_a_view_of_an_input(self._module.graph)

    def __call__(self, args: list[Any]) -> Any:
        for position, dtype in self._gradient_types.items():
            if args[position].dtype is not dtype:
                args[position] = args[position].to(dtype)
        if is_autocast_on():  # the graph holds the casts that were asked for when it was traced
            with without_autocast():
                return self._run(args)
        return self._run(args)

    def _run(self, args: list[Any]) -> Any:
        frame = self._frame
        if self._is_forward:  # backward runs outside the wrapper's call, perhaps on another thread
            active = frame.owner or ACTIVE_SESSION.get()
            frame.latest_session = ref(active) if active else None
        session = frame.latest_session() if frame.latest_session else None
        frame.awaiting_backward = session if self is not frame.graphs[-1] else None
        if session is None:
            return self._module.forward(*args)
        values, compiled = self._symbols.read(args), None
        if session.survey is not None:
            for graph in self._with_backward(values):
                # A backward graph is counted with its forward one.
                session.survey.note(graph._key(values), self._source_of(graph, session, args), self._is_forward)
        else:
            compiled = session.router.routes.get(self._key(values)) or self._add(session, values, args)
        if session.is_capturing:
            for graph in self._with_backward(values):
                session.router.routes[graph._key(values)].calls += 1
        run = compiled.run if compiled else self._run_as_traced
        return observe(Visit(compiled, args, frame, run)) if (observe := _OBSERVER.get()) else run(args)

    def _run_as_traced(self, args: list[Any]) -> Any:
        return self._module.forward(*args)

    def _key(self, values: Values) -> GraphKey:
        # Dynamo traces again when matmul's precision is changed, but not when cuDNN's is.
        precision = convolution_precision() if self._has_gpu_convolution else None
        return GraphKey(self, tuple(values[symbol] for symbol in self._symbols.all), precision)

    def _with_backward(self, values: Values) -> list[CapturedGraph]:
        graphs = self._frame.graphs if self._is_forward else [self]
        return [graph for graph in graphs if values.keys() >= set(graph._symbols.all)]

    def _source_of(self, graph: CapturedGraph, session: Session, args: Sequence[Any]) -> Source:
        """`graph` is this one, whose arguments these are, or its backward graph."""
        if graph not in session.router.sources:
            parameters = frozenset(n for n, arg in enumerate(args) if isinstance(arg, torch.nn.Parameter))
            fixed = parameters | self.inputs.static
            is_inference = len(self._frame.graphs) == 1
            freezes = session.options.freeze and is_inference
            frozen = fixed - self.inputs.mutated if freezes else frozenset()
            with without_modes():
                exact_types = likely_exact_types(args, [n for n in frozen if session.options.compacts(args[n])])
            weights = Weights(parameters, frozen, fixed, exact_types) if graph is self else Weights()
            weights = replace(weights, is_backward=not graph._is_forward)
            session.router.sources[graph] = Source(graph._module, weights, is_inference)
        return session.router.sources[graph]

    def _add(self, session: Session, values: Values, args: Sequence[Any]) -> Compiled | None:
        if session.is_prepared:
            return session.serving(self._key(values), self._source_of(self, session, args))
        # Compiling is no part of the call, so a mode that watches the call must not see it.
        with session.lock, without_modes():
            for graph in self._with_backward(values):
                if (key := graph._key(values)) not in session.router.routes:
                    session.router.add(key, self._source_of(graph, session, args))
            if not session.is_capturing:
                allowance, self._frame.allowance = self._frame.allowance, None
                session.settle(allowance() if allowance else None)
            return session.router.routes[self._key(values)]


def _depends_on_strides(module: GraphModule) -> bool:
    """Asked of Dynamo's graph, as tracing makes such calls of its own, which suit whatever strides it met."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))
    return any(_name_of(call.target).rstrip("_") in _SEEING_STRIDES for call in calls)


def _name_of(target: Any) -> str:
    """Of a method, a function or an operator, without the overload's."""
    return str(getattr(target, "__name__", target)).partition(".")[0]


@cache
def shared_backend(tracing: Tracing) -> Callable[..., Any]:
    def autosched(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return Frame(tracing).compile(module, example_inputs)

    return autosched


def _report_recompile_limit(record: logging.LogRecord) -> bool:
    """Past its limit Dynamo runs a function uncompiled, and says so only in this log."""
    if record.levelno < logging.WARNING or "recompile_limit" not in (message := record.getMessage()):
        return True
    named = (owner for place, owner in list(SESSIONS_BY_PLACE.items()) if f"({place})" in message)
    if session := ACTIVE_SESSION.get() or next(named, None):
        reason = "Dynamo reached its recompile limit, so some calls run uncompiled"
        if session.options.strict:
            raise MissingKernelError(f"{reason}; run with TORCH_LOGS=recompiles to see why")
        session.choices.note_fallback("a whole function", reason)
        warnings.warn(f"{reason}; run with TORCH_LOGS=recompiles to see why", stacklevel=1)
    return True


RECOMPILE_LOGGER.addFilter(_report_recompile_limit)
