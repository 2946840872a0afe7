"""Find the linear layer whose results only a loss reads."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_autosched.capture.substitutes.calls import arguments_of, example, is_plain
from torch_autosched.graph.sizes import hint
from torch_autosched.torch_internals import version_of

_KEEPING_ROWS = ("view", "reshape", "flatten", "contiguous", "float", "to", torch.reshape, torch.flatten)
# Without the factor that a scaler gives the loss, gradients in float16 would be too small to hold.
_TYPES = (torch.bfloat16, torch.float32, torch.float64)


class Projection(NamedTuple):
    operands: tuple[Any, ...]  # of `rows_weight_and_bias`
    bytes: int  # of the logits that the loss reads, in the call that is traced

    @staticmethod
    def rows_weight_and_bias(
        x: Tensor, weight: Tensor, bias: Tensor | None, slices: Any, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = x[tuple(slices)].reshape(-1, x.shape[-1])
        return rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


def projection_behind(logits: Node) -> Projection | None:
    """Between the two there may be reshapes, casts to wider types, and a slice of the rows before any reshape."""
    steps: list[Any] = [logits]
    while steps[-1].target in (*_KEEPING_ROWS, operator.getitem) and is_plain(steps[-1].args[0]):
        steps.append(steps[-1].args[0])
    linear, classes = steps[-1], example(logits).shape[1]
    if linear.target is not F.linear or not all(len(step.users) == 1 for step in steps) or not isinstance(classes, int):
        return None
    x, weight, bias = arguments_of(linear, "input weight bias").values()
    dtype, operands = example(linear).dtype, [operand for operand in (x, weight, bias) if operand is not None]
    if dtype not in _TYPES or not is_plain(weight, [2]) or not (bias is None or is_plain(bias, [1])):
        return None
    if not all(map(is_plain, operands)) or not all(_keeps_logits(example(step), example(linear)) for step in steps):
        return None
    if (slices := _slices(steps, linear)) is None or _may_be_written(operands, linear, logits):
        return None
    return Projection((x, weight, bias, slices, dtype), hint(example(logits).shape[0]) * classes * dtype.itemsize)


def _keeps_logits(step: Tensor, logits: Tensor) -> bool:
    is_no_narrower = step.dtype is logits.dtype or (step.is_floating_point() and step.itemsize > logits.itemsize)
    return is_no_narrower and step.device == logits.device and step.shape[-1:] == logits.shape[-1:]


def _slices(steps: list[Any], linear: Node) -> list[Any] | None:
    """Those that take the same rows of the layer's input."""
    match [step for step in steps if step.target is operator.getitem]:
        case []:
            return []
        case [step] if example(step.args[0]).shape == example(linear).shape:
            index = step.args[1] if isinstance(step.args[1], tuple) else (step.args[1],)
            if step.all_input_nodes[1:] or not all(item is ... or isinstance(item, slice) for item in index):
                return None
            reaches_classes = ... in index or len(index) == example(linear).dim()
            return None if reaches_classes and index[-1] not in (..., slice(None)) else list(index)
    return None


def _may_be_written(operands: list[Any], linear: Node, logits: Node) -> bool:
    """The substitute reads them later than the layer did. One that was ever written has a later version."""
    (loss,) = logits.users
    between = (node for node in linear.graph.nodes if linear < node < loss and node.op != "placeholder")
    is_ever_written = any(version_of(example(operand)) for operand in operands)
    return any(example(node) is None or (is_ever_written and _is_in_place(node)) for node in between)


def _is_in_place(node: Node) -> bool:
    return any(example(source) is example(node) for source in node.all_input_nodes) and bool(version_of(example(node)))
