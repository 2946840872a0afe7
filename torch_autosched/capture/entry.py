"""The function that Dynamo compiles for one model, and a way to call it that never traces."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule

from torch_autosched.capture.dynamo import ENTRY_NAME, Frame
from torch_autosched.capture.tracing import Tracing
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.torch_internals import (
    blind_to_inference_mode,
    dispatch_keys,
    dynamos_signals,
    raising_at_graph_breaks,
    tree_leaves,
    tree_map_only,
    with_dispatch_keys,
    without_autograd_keys,
    without_compiling,
)

UNTRACED: Any = object()  # in the place of a result
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_serial_numbers = itertools.count()
_callers_keys: ContextVar[tuple[Any, Any] | None] = ContextVar("autosched_dispatch_keys", default=None)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _call_forward(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


def _call_if_traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else UNTRACED


def _call_forward_if_traced(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else UNTRACED


def entry_for(model: Any) -> Callable[..., Any]:
    """It takes the model, the tuple of arguments and the dict of keywords."""
    return _own_copy(_call_forward if isinstance(model, torch.nn.Module) else _call)


def _own_copy(template: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo caches, and counts recompiles, by code object."""
    code = template.__code__.replace(co_name=f"{ENTRY_NAME}{next(_serial_numbers)}")
    scope = {"__name__": __name__, "__builtins__": __builtins__, "torch": torch, "UNTRACED": UNTRACED}
    return types.FunctionType(code, scope)


class WholeCalls:
    """A model's calls that are one graph each, with no break. One trace serves `no_grad` and `inference_mode` alike."""

    def __init__(self, model: Any, dynamic: bool | None, tracing: Tracing) -> None:
        entry = _own_copy(_call_forward_if_traced if isinstance(model, torch.nn.Module) else _call_if_traced)
        options: dict[str, Any] = {"guard_filter_fn": blind_to_inference_mode}
        self._tracing = torch.compile(entry, backend=_whole_backend(tracing), dynamic=dynamic, options=options)
        self._traced = without_compiling(entry)
        self.frames: list[Frame] = []

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`UNTRACED`, with nothing done, unless such a call has been traced."""
        result = self._call(model, args, kwargs)
        return self._call_on_dense_copies(model, (args, kwargs)) if result is UNTRACED else result

    def trace_and_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`UNTRACED`, with nothing done, if the call is not one graph."""
        token = _frames.set(self.frames)
        try:
            with raising_at_graph_breaks():
                return self._tracing(model, args, kwargs)
        except dynamos_signals():
            return UNTRACED
        finally:
            _frames.reset(token)

    def _call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            return self._traced(model, args, kwargs)
        token = _callers_keys.set(dispatch_keys())
        try:
            with without_autograd_keys():
                return self._traced(model, args, kwargs)
        finally:
            _callers_keys.reset(token)

    def _call_on_dense_copies(self, model: Any, arguments: Arguments) -> Any:
        """A slice of a larger tensor has strides of its own, and would need a trace for those."""
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        if not all(frame.takes_copies_of_its_arguments for frame in self.frames) or all(map(_is_dense, tensors)):
            return UNTRACED
        originals = {id(tensor): tensor for tensor in tensors if not _is_dense(tensor)}
        copies = {key: _dense_copy(tensor) for key, tensor in originals.items()}
        result = self._call(model, *_replaced(arguments, copies))
        # An argument that the model only hands back never enters the graph.
        return _replaced(result, {id(copies[key]): tensor for key, tensor in originals.items()})


def _replaced(tree: Any, by_id: Mapping[int, torch.Tensor]) -> Any:
    if not any(id(leaf) in by_id for leaf in tree_leaves(tree)):
        return tree
    return tree_map_only(torch.Tensor, lambda tensor: by_id.get(id(tensor), tensor), tree)


_frames: ContextVar[list[Frame]] = ContextVar("autosched_frames")  # of the `WholeCalls` that is tracing


@cache
def _whole_backend(tracing: Tracing) -> Callable[..., Any]:
    return lambda module, example_inputs: _compile_whole(Frame(tracing), module, example_inputs)


def _compile_whole(frame: Frame, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    compiled = frame.compile(module, example_inputs)
    if not frame.graphs:
        raise AutoschedError("the graph stays with PyTorch")
    _frames.get().append(frame)

    def call(*args: Any) -> Any:
        if (keys := _callers_keys.get()) is None:
            return compiled(*args)
        with with_dispatch_keys(*keys):  # only the guards are to go without autograd's
            return compiled(*args)

    return call


def dimension_order(tensor: torch.Tensor) -> list[int]:
    """From the outermost in memory to the innermost. An expanded axis has no place there, and keeps its own."""
    dims, strides = range(tensor.dim()), tensor.stride()
    if tensor.is_contiguous():
        return list(dims)
    placed = iter(sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim]))
    return [next(placed) if strides[dim] else dim for dim in dims]


def _is_dense(tensor: torch.Tensor) -> bool:
    """Also along its axes of size 1, whose strides Dynamo guards like any others."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return True
    step = 1
    for dim in reversed(dimension_order(tensor)):
        if tensor.stride(dim) != step:
            return False
        step *= max(1, tensor.size(dim))
    return True


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    order = dimension_order(tensor)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
