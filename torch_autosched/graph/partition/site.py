"""One use of a task in a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.search.task import Task


@dataclass(frozen=True, eq=False)
class Site:
    """One use of a task. `outputs` gives, for each node that others read, its position among the new tensors."""

    task: Task
    nodes: list[Node]
    arguments: list[Node]
    outputs: dict[Node, int]
    layouts: dict[Node, Buffer]  # of those nodes, with the strides that even their axes of size 1 were traced with
    divisors: list[Node]  # the inputs that must be checked for zeros before the kernel runs
    sizes: dict[Size, Any]  # the expression of each run-time size
    flops: int
    products: list[Node]
    stored_over: Mapping[Node, Node] = field(default_factory=dict)  # more results, each with the argument it replaces
