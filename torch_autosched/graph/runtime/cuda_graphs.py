"""Run a whole inference graph as one CUDA graph."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from torch_autosched.graph.nodes import is_mutation, returns_a_view_of_an_input, tensors_of
from torch_autosched.graph.writes import is_write
from torch_autosched.lowering.runtime.recording import captured
from torch_autosched.own_operators import TRUSTED_NAMESPACES
from torch_autosched.torch_internals import OperatorBase, OpOverload, is_under_a_mode, storage_id

_MOST_RECORDINGS = 32  # of one graph, for different sizes, streams or instances
_WAITING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)


def replay_obstacle(graph: Graph) -> str | None:
    """Why recording the graph's launches would not record all that it does."""
    tensors = [tensor for node in graph.nodes for tensor in tensors_of(node)]
    if len({tensor.device for tensor in tensors}) > 1 or any(tensor.layout != torch.strided for tensor in tensors):
        return "its tensors are sparse, or on several devices"
    for node in graph.nodes:
        operator: Any = node.target
        if not isinstance(operator, OpOverload):
            if isinstance(operator, OperatorBase):
                return f"{operator} runs Python"
        elif operator.namespace not in TRUSTED_NAMESPACES or (is_mutation(node) and not is_write(node)):
            return f"{operator} may have effects of its own"
        elif operator is not torch.ops.aten.index.Tensor and any(tag in operator.tags for tag in _WAITING_TAGS):
            return f"{operator} waits for the GPU"
    if returns_a_view_of_an_input(graph):
        return "it returns a view of an input"
    return None


@dataclass(frozen=True)
class _Recording:
    replay: Callable[[], None]
    inputs: dict[int, Tensor]  # by position, the memory that the recording reads in the place of the caller's
    results: Sequence[Any]


class Replayer:
    """Inputs are copied in and results out, so callers may keep them. Those `in_place` are used where they lie.

    While it is switched off, calls pass through.
    """

    def __init__(self, forward: Callable[..., Any], in_place: Collection[int], is_on: bool = True) -> None:
        self._is_on = is_on
        self._forward, self._in_place = forward, in_place
        self._recordings: OrderedDict[Hashable, _Recording | None] = OrderedDict()
        self._pools: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def switch(self, is_on: bool) -> None:
        self._is_on = is_on

    def release(self) -> None:
        """Give back the memory of its recordings."""
        with self._lock:
            self._recordings.clear()
            self._pools.clear()

    def __call__(self, sizes: tuple[int, ...], frozen: Sequence[Tensor], args: list[Any]) -> Any:
        if not self._is_on:
            return self._forward(sizes, frozen, args)
        tensors = {n: arg for n, arg in enumerate(args) if isinstance(arg, Tensor) and n not in self._in_place}
        any_tensor = next((arg for arg in args if isinstance(arg, Tensor)), None)
        if any_tensor is None or is_under_a_mode() or torch.cuda.is_current_stream_capturing():
            return self._forward(sizes, frozen, args)
        with self._lock, torch.cuda.device_of(any_tensor), torch.no_grad():
            stream = torch.cuda.current_stream()
            key = (
                stream,
                *(arg for arg in args if not isinstance(arg, Tensor)),
                *(tensor.data_ptr() for tensor in (*frozen, *(args[n] for n in self._in_place))),
                *((tensor.shape, tensor.stride()) for tensor in tensors.values()),
            )
            if key not in self._recordings:  # sizes that come only once, as in decoding, are not worth recording
                self._recordings[key] = None
                self._forget_oldest()
                return self._forward(sizes, frozen, args)
            self._recordings.move_to_end(key)
            if (recording := self._recordings[key]) is None:
                return self._record(key, sizes, frozen, args, tensors)
            for position, tensor in tensors.items():
                _span(recording.inputs[position]).copy_(_span(tensor))
            recording.replay()
            return _copied(recording.results)

    def _forget_oldest(self) -> None:
        while len(self._recordings) > _MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        if not any(self._recordings.values()):  # a pool ends with its last graph
            self._pools.clear()

    def _record(
        self,
        key: Hashable,
        sizes: tuple[int, ...],
        frozen: Sequence[Tensor],
        args: list[Any],
        tensors: dict[int, Tensor],
    ) -> list[Any]:
        """Recording runs the graph once first. That run gives this call's results, so that a cache is written once."""
        with torch.inference_mode(False), torch.no_grad():  # a call outside that mode may have to fill them
            inputs = {n: _span(x).clone().as_strided(x.shape, x.stride()) for n, x in tensors.items()}
        # Results are copied out at once, so the recordings for one stream can share their intermediates' memory.
        pool = self._pools.setdefault(torch.cuda.current_stream(), torch.cuda.graph_pool_handle())
        first_results: list[Sequence[Any]] = []

        def call() -> Sequence[Any]:
            results = self._forward(sizes, frozen, [inputs.get(n, arg) for n, arg in enumerate(args)])
            first_results[:] = first_results or [results]
            return results

        try:
            replay, results = captured(call, pool)
            self._recordings[key] = _Recording(replay, inputs, results)
        except torch.OutOfMemoryError:
            if not first_results:
                raise
            warnings.warn("a graph runs without a CUDA graph from now on, as there is no memory for one", stacklevel=1)
            self._is_on = False
        return _copied(first_results.pop())


def _span(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last, so that a copy keeps gaps and repeats."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))


def _copied(results: Sequence[Any]) -> list[Any]:
    """Copies that share memory with each other just as the results do."""
    storages = {storage_id(r): r.untyped_storage() for r in results if isinstance(r, Tensor)}
    copies = {identity: storage.clone() for identity, storage in storages.items()}
    return [
        r.new_empty(0).set_(copies[storage_id(r)], r.storage_offset(), r.shape, r.stride())
        if isinstance(r, Tensor)
        else r
        for r in results
    ]
