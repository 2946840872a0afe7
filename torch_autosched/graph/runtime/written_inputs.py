"""What must hold in each call for a graph to change its inputs in place. Dynamo guards none of it."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_autosched.graph.nodes import is_static, value_of
from torch_autosched.graph.sizes import expression
from torch_autosched.graph.writes import written_inputs
from torch_autosched.lowering.ir.expr import ALIGNMENT
from torch_autosched.torch_internals import is_under_a_mode

Run = Callable[[list[Any]], Any]


def guarding_writes(run: Run, traced: GraphModule, parameters: Collection[int]) -> Run:
    """A call in which a written input overlaps another, or has lost its alignment, goes to the `traced` graph.

    That one writes only at its end.
    """
    if not (written := written_inputs(traced.graph)):
        return run
    values = enumerate(map(value_of, traced.graph.find_nodes(op="placeholder")))
    tensors = {n: value for n, value in values if isinstance(value, Tensor) and value.layout == torch.strided}
    # Each with its bytes from first to last, unless that depends on the call.
    watched = [
        (n, is_static(t) and _reach(t), n in written) for n, t in tensors.items() if n in written or n not in parameters
    ]
    offsets = {n: expression(tensors[n].storage_offset() * tensors[n].itemsize) for n in written if tensors[n].is_cuda}
    aligned = [n for n, offset in offsets.items() if isinstance(offset, int) and offset % ALIGNMENT == 0]

    def guarded(args: list[Any]) -> Any:
        if is_under_a_mode():  # it sees no kernel, and may move a tensor that is about to be written
            for position in written:
                args[position].copy_(args[position])
        spans = sorted((start := args[n].data_ptr(), start + (reach or _reach(args[n])), w) for n, reach, w in watched)
        # A kernel would get a copy of a misaligned input, and another might be given a view of the original.
        is_misaligned = any(args[position].data_ptr() % ALIGNMENT for position in aligned)
        return traced.forward(*args) if is_misaligned or _overlap(spans) else run(args)

    return guarded


def _reach(tensor: Tensor) -> int:
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (steps + 1) * tensor.itemsize if tensor.numel() else 0


def _overlap(spans: list[tuple[int, int, bool]]) -> bool:
    """Each is a start, an end, and whether it is written. They are in order."""
    last_end = last_written_end = 0
    for start, end, is_written in spans:
        if start < (last_end if is_written else last_written_end):
            return True
        last_end = max(last_end, end)
        last_written_end = end if is_written else last_written_end
    return False
