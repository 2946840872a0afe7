"""`compare`: each kernel of a tuned model beside the operators that it replaced, on the inputs that it really gets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from torch_autosched.choices import Identity
from torch_autosched.comparing.race import seconds_of
from torch_autosched.comparing.rounding import relative_error
from torch_autosched.graph.runtime.probes import Pair, Probes
from torch_autosched.reporting.tables import table
from torch_autosched.session.session import Session
from torch_autosched.session.suspects import with_probes
from torch_autosched.torch_internals import without_modes

_TURNS = 5


@dataclass(frozen=True)
class KernelComparison:
    """`error` is the largest difference in any of its `count` uses, over the largest value of that result."""

    name: str
    ops: tuple[str, ...]
    count: int
    error: float
    kernel_us: float
    operators_us: float


class Comparison(list[KernelComparison]):
    """One row for each task, the largest error first. It prints as a table."""

    clocks: Sequence[str] = ()

    def __repr__(self) -> str:
        def cells(row: KernelComparison) -> list[str]:
            return [row.name, str(row.count), f"{row.error:.1e}", f"{row.kernel_us:,.1f}", f"{row.operators_us:,.1f}"]

        rows = table(("task", "count", "error", "kernel us", "operators us"), map(cells, self))
        return "\n".join([rows, *(f"Times are of whole calls from Python, {clock}." for clock in self.clocks)])


def compared(session: Session, call: Callable[[], object]) -> Comparison:
    """`call` calls the tuned model."""
    rows: dict[Identity, KernelComparison] = {}

    def watch(pair: Pair, tensors: Sequence[Tensor], operands: Sequence[Any], sizes: tuple[int, ...]) -> None:
        task = pair.site.task
        with without_modes(), torch.no_grad():
            ours, our_copies = _with_copies(tensors, [operands[n] for n in pair.written])
            theirs, their_copies = _with_copies(operands, [operands[n] for n in pair.written])
            sides = partial(pair.launcher, *ours, sizes=sizes), partial(pair.operators, *theirs)
            results = zip([*sides[0](), *our_copies], [*sides[1](), *their_copies], strict=True)
            error = max(relative_error(actual, expected) for actual, expected in results)
            if known := rows.get(task.identity):
                rows[task.identity] = replace(known, count=known.count + 1, error=max(error, known.error))
            else:
                turns = [[seconds_of(side) * 1e6 for side in sides] for _ in range(_TURNS)]
                rows[task.identity] = KernelComparison(task.name, task.ops, 1, error, *map(median, zip(*turns)))

    with session.lock:
        call()  # which compiles whatever these inputs need
        with with_probes(session, Probes(watch=watch)):
            call()
    comparison = Comparison(sorted(rows.values(), key=lambda row: -row.error))
    comparison.clocks = list(dict.fromkeys(session.report.tasks[identity].clock for identity in rows))
    return comparison


def _with_copies(values: Sequence[Any], written: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """The values with a copy in the place of each tensor that is written, and those copies."""
    copies = {id(tensor): tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) for tensor in written}
    return [copies.get(id(value), value) for value in values], list(copies.values())
