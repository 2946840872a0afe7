"""One thing to tune."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from uuid import uuid4

from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.serialize import program_to_json
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.ir.target import Target

RANGE_SUFFIX = "_at_most"


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A program on a target.

    `count` is how often the model uses it. `library` computes the same with PyTorch's own kernels.
    `weights` are the inputs that are parameters, which a model reads once and so finds in no cache.
    """

    program: Program
    target: Target
    signature: Signature
    ops: tuple[str, ...] = ()
    count: int = 1
    library: Callable[..., Any] | None = None
    weights: tuple[int, ...] = ()
    example_sizes: tuple[int, ...] = ()  # of the program's run-time sizes; it is timed at their largest
    example_inputs: tuple[Any, ...] | None = None  # real values of the program's inputs, to measure on
    inputs_token: str | None = None  # tells the runner one set of example inputs from another
    spared_bytes: int = 0  # that would be moved as well, if the library had its products
    origins: frozenset[str] = frozenset()  # the names of its operators, and of those that they were decomposed from
    model_weight_bytes: int | None = None  # that its model reads between two uses of one weight, if that is known

    @property
    def name(self) -> str:
        """One that serves a range of sizes is named after the largest. Its key does not depend on the suffix."""
        return self.program.name + RANGE_SUFFIX if self.program.sizes else self.program.name

    @cached_property
    def key(self) -> str:
        """Equal for tasks that compute the same on the same layouts, whatever the target."""
        text = json.dumps([program_to_json(self.program), self.weights], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def identity(self) -> tuple[str, str]:
        return self.key, self.target.key

    @property
    def work(self) -> int:
        """A rough size of all its uses, before any is measured. A byte costs about four operations."""
        return self.count * (self.program.flops + 4 * self.program.bytes_moved)

    @property
    def weight_bytes(self) -> int:
        return sum(self.program.inputs[n].span * self.program.inputs[n].dtype.bytes for n in self.weights)

    def with_inputs(self, *tensors: Any) -> Task:
        """The task, measured on copies of these tensors in the place of random ones."""
        from torch_autosched.lowering.runtime.launcher import check_arguments, input_views

        check_arguments(self.name, self.signature, tensors, None)
        views = input_views(self.program.inputs, self.signature, tensors)
        return replace(self, example_inputs=tuple(view.cpu().clone() for view in views), inputs_token=uuid4().hex)

    def __repr__(self) -> str:
        return f"<Task {self.name} x{self.count} for {self.target.kind}>"


def deduplicate(tasks: Iterable[Task]) -> list[Task]:
    """One of each, with the counts added up, heaviest first."""
    merged: dict[tuple[str, str], Task] = {}
    for task in tasks:
        known = merged.get(task.identity)
        merged[task.identity] = replace(known, count=known.count + task.count) if known else task
    return sorted(merged.values(), key=lambda task: -task.work)
