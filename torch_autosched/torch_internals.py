"""Every private name of torch's that the package uses. When a new torch breaks something, look here first.

Dynamo, AOTAutograd and SymPy take a second to import, and a runner or a package needs none, so functions import them.
"""

from __future__ import annotations

import copy
import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter, or_
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._decomp import get_decompositions as get_decompositions
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._guards import TracingContext
from torch._higher_order_ops.out_dtype import out_dtype as out_dtype
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

# Tensors, operators and modes

CHILDREN = "_modules"  # the attribute in which a module holds its submodules
elementwise_dimension_order = compute_elementwise_output_logical_to_physical_perm
has_storage = torch._C._has_storage
is_autocast_on = torch._C._is_any_autocast_enabled
nested_attribute = torch.fx.graph_module._get_attr
schema_of = attrgetter("_schema")  # an operator's
version_of = attrgetter("_version")  # a tensor's, which each write in place raises
without_autocast = torch._C._DisableAutocast
without_modes = _disable_current_modes


def unwrapped_operator(operator: Any) -> Any:
    """The operator inside what `torch.library.custom_op` returns. Anything else is returned as it is."""
    return getattr(operator, "_opoverload", operator)


def operator_on_lists(name: str) -> Any:
    """The form of an ATen operator that takes lists of tensors."""
    return getattr(torch.ops.aten, f"_foreach_{name}")


def as_python(expression: Any) -> str:
    """A SymPy expression, as PyTorch prints it for its own guards. It may name `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one another, fake ones too."""
    return tensor.untyped_storage()._cdata


def after_each_load(hook: Callable[[list[Any]], None]) -> None:
    """From now on, each module that loads a state dict passes its own parameters and buffers to the hook."""
    load = torch.nn.Module._load_from_state_dict

    @functools.wraps(load)
    def load_then_hook(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        try:
            load(module, *args, **kwargs)
        finally:
            hook([*module._parameters.values(), *module._buffers.values()])

    torch.nn.Module._load_from_state_dict = load_then_hook  # type: ignore[assignment]


def is_under_a_mode() -> bool:
    """Whether a `TorchDispatchMode` watches the operators that run."""
    return bool(torch._C._len_torch_dispatch_stack())


def is_profiling() -> bool:
    """Whether `torch.profiler` records."""
    return torch.autograd.profiler._is_profiler_enabled


def is_under_a_transform() -> bool:
    """Such as `vmap`, or forward-mode autograd."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


# Dynamo

RECOMPILE_LOGGER = logging.getLogger("torch._dynamo.convert_frame")
_RECOMPILE_LIMITS = ("recompile_limit", "accumulated_recompile_limit")
_OPERATOR_MODULES = frozenset(
    ["_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._ops.aten"]
)


class TracedFrame(NamedTuple):
    owner: Any  # one object for each call of `torch.compile`, which Dynamo wraps the backend in
    code: CodeType
    ends_in_graph_break: bool
    local_variables: Mapping[str, Any]


def frame_being_traced() -> TracedFrame:
    """Only while Dynamo calls a backend."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    is_broken = tracer.output.compile_subgraph_reason.graph_break
    return TracedFrame(tracer.output.compiler_fn, tracer.f_code, is_broken, tracer.f_locals)


def modules_around(node: Node) -> list[tuple[int, str]]:
    """The id and the class's name of each module whose call one of Dynamo's nodes is part of."""
    stack = node.meta.get("nn_module_stack", {})
    keys = {key.partition("@")[0]: kind for key, (_, kind) in stack.items()}  # a module's later calls are numbered
    # The nodes of an exported program bring their own stack, which holds qualified names in the place of classes.
    names = {key: kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__ for key, kind in keys.items()}
    return [(int(key) if key.isdigit() else 0, name) for key, name in names.items()]


def fake_mode_being_traced() -> FakeTensorMode:
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def is_plain_operator(function: object) -> bool:
    """Others, such as custom operators and `allow_in_graph` functions, may do more than their results show."""
    return getattr(function, "__module__", None) in _OPERATOR_MODULES


def is_marked_static(placeholder: Node) -> bool:
    """Whether Dynamo takes it for a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def with_flat_inputs(module: GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a graph that takes lists or dicts as one that takes their items."""
    from torch._dynamo.utils import flatten_graph_inputs

    return flatten_graph_inputs(module, inputs, compiler)


def indexing_under_vmap() -> AbstractContextManager[Any]:
    """Meanwhile `table[position]` works where `vmap` has made the position a scalar."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def gradient_of_indexing_under_vmap() -> Any:
    """The operator that adds values into zeros at some positions."""
    from torch._dynamo._trace_wrapped_higher_order_op import zeros_and_scatter

    return zeros_and_scatter._opoverload


def graph_breaks() -> Counter[str]:
    """How often Dynamo has given each reason so far."""
    from torch._dynamo.utils import counters

    return Counter(counters["unimplemented"] + counters["graph_break"])


def dynamos_signals() -> tuple[type[Exception], ...]:
    """Dynamo steers by these exceptions: it traces again, or leaves a function uncompiled."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, *exc.exceptions_allowed_to_be_fallback


@contextmanager
def recompile_limits_multiplied(factor: int) -> Iterator[None]:
    """`config.patch` would cost more than a small kernel does."""
    config = torch._dynamo.config
    limits = {name: getattr(config, name) for name in _RECOMPILE_LIMITS}
    try:
        for name, limit in limits.items():
            setattr(config, name, limit * factor)
        yield
    finally:
        for name, limit in limits.items():
            setattr(config, name, limit)


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs what Dynamo has compiled for a call, and otherwise the function itself."""
    return torch._dynamo.run(function)


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo leaves it, and all that it calls, alone. Unlike `torch.compiler.disable`, that costs a call nothing."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def raising_at_graph_breaks() -> AbstractContextManager[Any]:
    """Unlike `fullgraph=True`, this does not make Dynamo trace through `item` or `nonzero`."""
    return torch._dynamo.error_on_graph_break(True)


@contextmanager
def traced_as_dynamic(sizes: Sequence[tuple[torch.Tensor, int]], integers: Collection[str | int]) -> Iterator[None]:
    """For dimensions of tensors, and for integers by their last keys or attribute names. It leaves no mark behind."""
    earlier = [(tensor, copy.deepcopy(_marks_of(tensor))) for tensor, _ in sizes]
    names = [rf".*(\.{key}|\[{key!r}\])$" for key in integers if isinstance(key, int) or key.isidentifier()]
    try:
        for tensor, dim in sizes:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        config: Any = torch.compiler.config
        with config.patch(dynamic_sources=",".join([config.dynamic_sources, *names])):
            yield
    finally:
        for tensor, marks in earlier:
            for name in _marks_of(tensor):
                delattr(tensor, name)
            vars(tensor).update(marks)


def _marks_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if "_dynamo_" in name}


def marked_ranges(tensor: torch.Tensor) -> dict[int, tuple[int | None, int | None]]:
    """The least and the most that `mark_dynamic` has given each of its dimensions."""
    return {one.dim: (one.min, one.max) for one in getattr(tensor, "_dynamo_dynamic_range", ())}


def carry_static_address(original: torch.Tensor, other: torch.Tensor) -> None:
    """If `mark_static_address` has marked the original."""
    if kind := getattr(original, "_dynamo_static_input_type", None):
        vars(other)["_dynamo_static_input_type"] = kind


class ShapeGuards:
    """What Dynamo asks of the sizes in a call. It is made while Dynamo calls a backend, and may be read later."""

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output = InstructionTranslator.current_tx().output
        self._env, self._tracked = output.shape_env, list(output.tracked_fakes)

    def traced_tensors(self, variables: Mapping[str, Any]) -> dict[int, torch.Tensor]:
        """The fake that stood for each tensor in these variables of the frame, by its id. Unused ones have none."""
        from torch._dynamo.guards import _get_closure_vars

        names = ((name() if callable(name := one.source.name) else name, one.fake) for one in self._tracked)
        own = ((name, fake) for name, fake in names if any(f"L[{variable!r}]" in name for variable in variables))
        scope = {**_get_closure_vars(), "L": variables}
        return {id(eval(name, scope)): fake for name, fake in own if isinstance(fake, torch.Tensor)}

    @property
    def examples(self) -> dict[Any, Any]:
        """Each SymPy symbol's value in the call that was traced."""
        env = self._env
        return dict(env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val)

    @property
    def tests(self) -> list[Any]:
        tests = [guard.expr for guard in self._env.guards]
        for symbol in self.examples:
            bounds = self._env.var_to_range[symbol]
            tests += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            tests += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        return [self._env.replace(test) for test in tests]


# Dynamo guards the dispatch keys of each tensor, less those that the thread excludes. With grad off, the keys below
# are all that tells a call under `no_grad` from one under `inference_mode`, or an inference tensor from another.
_AUTOGRAD_KEYS = [
    getattr(torch._C.DispatchKey, name)
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
]
without_autograd_keys = functools.partial(
    torch._C._ExcludeDispatchKeyGuard, functools.reduce(or_, map(torch._C.DispatchKeySet, _AUTOGRAD_KEYS))
)
with_dispatch_keys = torch._C._ForceDispatchKeyGuard


def dispatch_keys() -> tuple[Any, Any]:
    """The arguments with which `with_dispatch_keys` comes back to the thread's present state."""
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def blind_to_inference_mode(guards: Sequence[Any]) -> list[bool]:
    """A `guard_filter_fn`. It keeps all guards, and with grad off has them built `without_autograd_keys`.

    Dynamo restores the thread's keys when it has finished compiling.
    """
    if not torch.is_grad_enabled():
        for key in _AUTOGRAD_KEYS:
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, True)
    return [True] * len(guards)


# AOTAutograd


def through_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    decompositions: Any,
    keeps_mutations: bool,
    before_partition: Callable[[GraphModule], GraphModule],
) -> Callable[..., Any]:
    """`forward` and `backward` compile its ATen graphs. A minimum cut decides what one saves and the other repeats.

    Dynamo's own `aot_autograd` would import much of Inductor, only to set up its logging.
    """
    from torch._functorch import config
    from torch._functorch._aot_autograd import graph_compile
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        return min_cut_rematerialization_partition(before_partition(joint), *args, **kwargs)

    compilers: dict[str, Any] = {"fw_compiler": forward, "inference_compiler": forward, "bw_compiler": backward}
    compilers["partition_fn"] = partition
    # By default the backward graph appears at the first backward pass, too late to share the search. Compiled so
    # early, it would be promised what the forward saves, and a backward pass that retains the graph be refused.
    # Its merging of duplicates would leave views whose traced values belong to the memory of a node that is gone.
    with (
        config.patch(force_non_lazy_backward_lowering=True, cse=False),
        patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *graphs: []),
    ):
        return aot_module_simplified(
            module, inputs, decompositions=decompositions, keep_inference_input_mutations=keeps_mutations, **compilers
        )


def inputs_being_traced() -> tuple[frozenset[int], frozenset[int], bool]:
    """The positions of the static inputs and of the mutated ones, and whether any is reshaped in place."""
    traced: Any = TracingContext.get().fw_metadata
    mutated = frozenset(n for n, info in enumerate(traced.input_info) if info.mutates_data)
    return frozenset(traced.static_input_indices), mutated, any(info.mutates_metadata for info in traced.input_info)


def mark_as_taking_a_list(function: Any) -> None:
    """AOTAutograd then passes its arguments as one list. The mark is on the instance, as wrappers copy only that."""
    function._boxed_call = True
