"""One call in Dynamo's graph, and what may stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_autosched.torch_internals import FakeTensor


class Substitute(NamedTuple):
    """It runs with autocast off. Its `arguments` may be nodes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    algorithm: str | None = None  # names one that makes tensors of other shapes, which older exported files cannot know


def example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def arguments_of(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    """By name. Those that were not given, and have none of the `defaults`, are None."""
    return dict.fromkeys(names.split()) | defaults | dict(zip(names.split(), node.args)) | dict(node.kwargs)


def is_plain(argument: Any, ranks: Sequence[int] | None = None) -> bool:
    """A dense tensor of no subclass, whose sizes depend on no data and are not 0."""
    tensor = example(argument)
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    sizes = (size if isinstance(size, int) else size.node.hint for size in tensor.shape)
    return all(sizes) and (ranks is None or tensor.dim() in ranks)


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """With its dimensions in this order in memory. Later views may count on the layout that Dynamo saw."""
    return x.permute(list(order)).contiguous().permute([order.index(dim) for dim in range(x.dim())])
